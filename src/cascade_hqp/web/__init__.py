"""What the commands that run a local HTTP server share: access control, error responses and uvicorn."""
