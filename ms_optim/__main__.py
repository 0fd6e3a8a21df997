"""`python -m ms_optim COMMAND`."""

import sys

from ms_optim.commands import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
