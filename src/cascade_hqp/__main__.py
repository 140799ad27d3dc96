"""`python -m cascade_hqp`, the form of the command line that `accelerate launch -m` takes."""

from cascade_hqp.cli import main

if __name__ == "__main__":
    main()
