import subprocess
import sys

from inference import progress


def test_a_notebook_without_widgets_gets_no_warning():
    # tqdm warns when it is first imported in what looks like a kernel.
    code = """
import runpy, sys, types, warnings
shell = types.SimpleNamespace(config={"IPKernelApp": {}})
sys.modules["IPython"] = types.SimpleNamespace(get_ipython=lambda: shell)
sys.modules["ipywidgets"] = None
warnings.simplefilter("error")
runpy.run_path(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", code, progress.__file__], check=True)
