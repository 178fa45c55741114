"""Networks described as JSON, with weights from a state dict."""

from trtbuild.builder.frontends.graph_json.assemble import assemble_document
from trtbuild.builder.frontends.graph_json.document import Document, read_document
from trtbuild.builder.frontends.graph_json.ops import json_schema

__all__ = ["Document", "assemble_document", "json_schema", "read_document"]
