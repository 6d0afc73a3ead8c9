"""``python -m spectral_gpu`` runs the command line."""

import sys

from spectral_gpu.cli import main

if __name__ == "__main__":
    sys.exit(main())
