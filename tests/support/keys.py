"""The key files of `rollmq keygen`."""

import json


def secrets_in(folder):
    fields = [json.loads(file.read_text()) for file in folder.glob("*.key")]
    return [one[name] for one in fields for name in ("secret", "redis_password")]
