"""`python -m kneron_mdl` is the `kneron-mdl` command."""

from kneron_mdl.cli import main

if __name__ == "__main__":
    main()
