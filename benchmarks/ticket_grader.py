import json


def grade(reply):
    """Accept only a JSON object with a string `topic` and a boolean `urgent`."""
    try:
        ticket = json.loads(reply)
    except ValueError:
        return False
    types = isinstance(ticket, dict) and {key: type(value) for key, value in ticket.items()}
    return types == {"topic": str, "urgent": bool}
