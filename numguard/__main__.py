import sys

from numguard.cli.main import main

sys.exit(main())
