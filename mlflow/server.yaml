# The MLflow UI that `corrsteer up` serves on 127.0.0.1. The store is in store/.
port: 5000
