"""`python -m bugs2pymc` is the `bugs2pymc` command."""

from bugs2pymc.cli import main

if __name__ == "__main__":
    main()
