"""Serves one Prefect deployment for each pack, on its schedule in params.yaml.

`corrsteer up` runs this file. To serve a team's Prefect server from this machine, set
PREFECT_API_URL. Add deployments of your own to the call below.
"""

from corrsteer.project import Project
from corrsteer.refit.deployments import deployments, serve

if __name__ == "__main__":
    serve(*deployments(Project.current()))
