"""The throughput, latency and memory of `cascade-hqp serve` on loopback.

    python -m scripts.benchmarks.serve MODEL IMAGE_DIRECTORY [--requests 10000] [--clients 8] [--out results.json]

Other options, such as `--no-sam`, go to the command. Each client keeps one connection open and sends the next
request when it has a response. Every 50th body is a truncated image, so that memory covers the error path too;
those count in neither throughput nor latency. The run stops after `--requests` or `--max-seconds`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from cascade_hqp.io.images import find_images
from cascade_hqp.serve.settings import TOKEN_VARIABLE

MAX_IMAGE_COUNT = 200
INVALID_BODY_INTERVAL = 50
MEMORY_SAMPLE_COUNT = 10
REQUEST_TIMEOUT_SECONDS = 120


class Server(NamedTuple):
    process: psutil.Process
    port: int


class Measurement(NamedTuple):
    """One response: `is_valid` says whether the request was, and `resident_bytes` is the server's."""

    finished_at: float
    latency_seconds: float
    is_valid: bool
    resident_bytes: int


@contextmanager
def start_server(model: str, server_arguments: Sequence[str]) -> Iterator[Server]:
    command = [sys.executable, "-m", "cascade_hqp", "serve", model, "--port", "0", *server_arguments]
    environment = os.environ | {TOKEN_VARIABLE: ""}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = urlsplit(process.stdout.readline().strip()).port
            if port is None:
                sys.exit("The server exited before printing its address.")
            yield Server(psutil.Process(process.pid), port)
        finally:
            process.terminate()


def run_client(server: Server, bodies: Sequence[bytes], indices: range, deadline: float) -> list[Measurement]:
    measurements = []
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=REQUEST_TIMEOUT_SECONDS)) as connection:
        for index in indices:
            started_at = time.perf_counter()
            if started_at > deadline:
                break
            body = bodies[index % len(bodies)]
            is_valid = (index + 1) % INVALID_BODY_INTERVAL != 0
            connection.request("POST", "/detect", body if is_valid else body[: len(body) // 2])
            response = connection.getresponse()
            content = response.read()
            finished_at = time.perf_counter()
            if response.status != (200 if is_valid else 400):
                raise RuntimeError(f"Request {index} got the status {response.status}: {content[:200]!r}")
            resident_bytes = server.process.memory_info().rss
            measurements.append(Measurement(finished_at, finished_at - started_at, is_valid, resident_bytes))
    return measurements


def get_cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def summarize_measurements(
    measurements: Sequence[Measurement], started_at: float, server_cpu_seconds: float
) -> dict[str, Any]:
    """Return the figures. Memory is the median of each tenth of the run, keyed by its last request's number."""
    measurements = sorted(measurements)
    latencies = [measurement.latency_seconds for measurement in measurements if measurement.is_valid]
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    seconds = measurements[-1].finished_at - started_at
    interval_size = max(len(measurements) // MEMORY_SAMPLE_COUNT, 1)
    megabytes = [measurement.resident_bytes / 10**6 for measurement in measurements]
    return {
        "requests": len(measurements),
        "seconds": round(seconds, 1),
        "requests_per_second": round(len(latencies) / seconds, 1),
        "requests_per_cpu_second": round(len(latencies) / server_cpu_seconds, 1),
        "median_latency_ms": round(1000 * percentiles[49]),
        "p99_latency_ms": round(1000 * percentiles[98]),
        "resident_megabytes": {
            end: round(statistics.median(megabytes[end - interval_size : end]), 1)
            for end in range(interval_size, len(megabytes) + 1, interval_size)
        },
        "max_resident_megabytes": round(max(megabytes), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--max-seconds", type=float, default=540)
    parser.add_argument("--out", type=Path)
    arguments, server_arguments = parser.parse_known_args()
    bodies = [path.read_bytes() for path in find_images(arguments.image_directory)[:MAX_IMAGE_COUNT]]
    if not bodies:
        parser.error(f"{arguments.image_directory} has no images.")

    with (
        start_server(arguments.model, server_arguments) as server,
        ThreadPoolExecutor(arguments.clients) as pool,
    ):
        startup_cpu_seconds = get_cpu_seconds(server.process)
        started_at = time.perf_counter()
        deadline = started_at + arguments.max_seconds
        futures = [
            pool.submit(
                run_client, server, bodies, range(first, arguments.requests, arguments.clients), deadline
            )
            for first in range(arguments.clients)
        ]
        measurements = [measurement for future in futures for measurement in future.result()]
        server_cpu_seconds = get_cpu_seconds(server.process) - startup_cpu_seconds
    report = json.dumps(summarize_measurements(measurements, started_at, server_cpu_seconds), indent=2)
    print(report)
    if arguments.out:
        arguments.out.write_text(report + "\n")


if __name__ == "__main__":
    main()
