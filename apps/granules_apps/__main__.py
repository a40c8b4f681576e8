"""`python -m granules_apps` is the `granules` command."""

from granules_apps.cli import main

if __name__ == "__main__":
    main()
