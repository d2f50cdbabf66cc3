# The Prefect UI that `corrsteer up` serves on 127.0.0.1. Its database is in .prefect/.
port: 4200
