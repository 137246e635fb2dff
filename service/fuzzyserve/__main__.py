"""The entry point of `python -m fuzzyserve`."""

from fuzzyserve.cli import main

if __name__ == "__main__":
    main()
