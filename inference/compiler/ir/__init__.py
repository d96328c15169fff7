"""The graph that every stage of the compiler reads and writes."""
