import sys

from lit_gpuguard.cli import main

sys.exit(main())
