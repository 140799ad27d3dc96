import logging

from scripts.paper.cli import main

if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    for logger_name in ("cascade_hqp", "scripts.paper"):
        logging.getLogger(logger_name).setLevel(logging.INFO)
    main()
