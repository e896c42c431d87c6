"""Train, evaluate or check an env: `python demo.py --help`."""

from vecenv.cli import main

if __name__ == "__main__":
    main()
