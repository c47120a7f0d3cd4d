"""A Faust app with one Kafka agent and an attached gate. Arguments: DATA_DIRECTORY APP_NAME TOPOLOGY_PATH."""

import os
import sys

import faust

import streamdq

if __name__ == "__main__":
    data_directory, app_name, topology_path = sys.argv[1:]
    app = faust.App(
        app_name, broker=f"kafka://{os.environ['STREAMDQ_KAFKA']}", datadir=data_directory, web_enabled=False
    )
    app.conf.topic_disable_leader = True

    @app.agent(app.topic(app_name, value_serializer="raw"))
    async def print_values(values):
        async for value in values:
            print(f"host agent received {value.decode()}")

    streamdq.attach(app, topology_path)
    faust.Worker(app, loglevel="warning", quiet=True).execute_from_commandline()
