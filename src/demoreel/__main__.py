"""`python -m demoreel`."""

from demoreel.cli import main

if __name__ == "__main__":
    main()
