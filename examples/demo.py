"""Run the three examples on data that needs no download. Pictures go into output/."""

import time

import autoencoder
import hierarchical
import topics

if __name__ == "__main__":
    for example in autoencoder, topics, hierarchical:
        print(f"\n== examples/{example.__name__}.py: {example.__doc__}\n", flush=True)
        start = time.perf_counter()
        example.main([])
        print(f"Took {time.perf_counter() - start:.0f} s")
    print("\nEach script also takes your own data: run it with --help.")
