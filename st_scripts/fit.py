"""The same as `python -m ms_optim fit`."""

from ms_optim.commands import run_as_script

if __name__ == "__main__":
    run_as_script("fit")
