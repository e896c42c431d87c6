"""`python -m vecenv`"""

from vecenv.cli import main

if __name__ == "__main__":
    main()
