"""Requests to the rollout of the default model."""

MODEL_PATH = "/admin/models/default"
ROLLOUT_PATH = f"{MODEL_PATH}/rollout"


def put_rollout(server, version=2, query=None, headers=None, **mode):
    body = {"version": version, **mode}
    return server.admin_client.put(ROLLOUT_PATH, json=body, params=query, headers=headers)


def fetch_rollout(server):
    return server.admin_client.get(ROLLOUT_PATH).raise_for_status().json()
