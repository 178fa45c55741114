"""HTTP, WebSocket and the page, over the service."""
