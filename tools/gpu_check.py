"""Another name for ``device_check.py``."""

from device_check import main

if __name__ == "__main__":
    main()
