"""What a worker can build. A server that does not build needs the type too, so it is not in the builder."""

from pydantic import BaseModel, ConfigDict


class Offer(BaseModel):
    model_config = ConfigDict(frozen=True)

    flavor: str
    version: str
    target: str

    @property
    def queue(self) -> str:
        return f"{self.flavor}-{self.version}-{self.target}"
