"""The schema. Every change to it needs a revision in `migrations/versions`."""

from datetime import UTC, datetime
from typing import Any, ClassVar, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

Model = TypeVar("Model", bound=BaseModel)


class Moment(sa.TypeDecorator[datetime]):
    """A time that is read in UTC. SQLite drops the zone, and PostgreSQL gives its own."""

    impl, cache_ok = sa.DateTime(timezone=True), True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {datetime: Moment}

    def to(self, model: type[Model], **others: Any) -> Model:
        """The record that has this row's columns of the same names, and `others`."""
        columns = {name: getattr(self, name) for name in model.model_fields if name in self.__table__.c}
        return model.model_validate(columns | others)


build_engines = sa.Table(
    "build_engines",
    Base.metadata,
    sa.Column("build_id", sa.ForeignKey("builds.id"), primary_key=True),
    sa.Column("engine_id", sa.ForeignKey("engines.id", ondelete="CASCADE"), primary_key=True, index=True),
)


class EngineRow(Base):
    __tablename__ = "engines"

    serial: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    key: Mapped[str] = mapped_column(unique=True)
    """The hash of everything that decides the engine."""
    manifest: Mapped[dict[str, Any]] = mapped_column(sa.JSON)
    as_uploaded: Mapped[bool] = mapped_column(default=False, server_default=sa.false())
    created_at: Mapped[datetime]


class BuildRow(Base):
    """A job: a build or, with `evaluated_id`, an evaluation."""

    __tablename__ = "builds"

    serial: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    status: Mapped[str] = mapped_column(index=True, default="queued")
    name: Mapped[str | None]
    filename: Mapped[str]
    options: Mapped[dict[str, Any]] = mapped_column(sa.JSON)
    cached: Mapped[bool] = mapped_column(default=False)
    error: Mapped[str | None]
    created_at: Mapped[datetime]
    finished_at: Mapped[datetime | None]
    source_sha256: Mapped[str | None]
    """Of the model, or of an evaluation's dataset."""
    weights_sha256: Mapped[str | None]
    rebuilt_from: Mapped[str | None]
    force: Mapped[bool] = mapped_column(default=False, server_default=sa.false())
    replaces: Mapped[str | None]
    """If set, the name moves only if it is still where this says."""
    move: Mapped[dict[str, Any] | None] = mapped_column(sa.JSON(none_as_null=True))
    evaluated_id: Mapped[str | None] = mapped_column(index=True)
    against_id: Mapped[str | None]
    """The engine that an evaluation compares with."""
    score: Mapped[dict[str, Any] | None] = mapped_column(sa.JSON(none_as_null=True))
    tags: Mapped[list["TagRow"]] = relationship(cascade="all, delete-orphan")
    engines: Mapped[list[EngineRow]] = relationship(secondary=build_engines, order_by=EngineRow.serial)
    parts: Mapped[list["PartRow"]] = relationship(
        back_populates="build", cascade="all, delete-orphan", order_by="PartRow.serial"
    )

    @property
    def noun(self) -> str:
        return "evaluation" if self.evaluated_id else "build"


class TagRow(Base):
    __tablename__ = "tags"

    build_id: Mapped[str] = mapped_column(sa.ForeignKey("builds.id"), primary_key=True)
    tag: Mapped[str] = mapped_column(primary_key=True, index=True)


class PartRow(Base):
    """One target of a build that has not ended, or the whole of such an evaluation."""

    __tablename__ = "parts"

    serial: Mapped[int] = mapped_column(primary_key=True)
    build_id: Mapped[str] = mapped_column(sa.ForeignKey("builds.id"), index=True)
    build: Mapped[BuildRow] = relationship(back_populates="parts")
    key: Mapped[str] = mapped_column(index=True)
    """The key that its engine will have."""
    queue: Mapped[str]
    options: Mapped[dict[str, Any]] = mapped_column(sa.JSON)
    """Those that override the build's."""
    status: Mapped[str] = mapped_column(index=True, default="queued")
    """`queued`, `running` or `done`."""
    attempts: Mapped[int] = mapped_column(default=0)
    engine_id: Mapped[str | None]
    """What the latest attempt stores its engine as."""
    worker_id: Mapped[str | None]
    leased_until: Mapped[datetime | None]
    sent_at: Mapped[datetime | None]


class NameRow(Base):
    __tablename__ = "names"

    name: Mapped[str] = mapped_column(primary_key=True)
    build_id: Mapped[str] = mapped_column(sa.ForeignKey("builds.id"), index=True)
    build: Mapped[BuildRow] = relationship()
    protected: Mapped[bool] = mapped_column(default=False, server_default=sa.false())
    gate: Mapped[dict[str, Any] | None] = mapped_column(sa.JSON(none_as_null=True))


class MoveRow(Base):
    """It outlives the builds that it names, so it repeats what they were made from."""

    __tablename__ = "moves"

    serial: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(sa.ForeignKey("names.name", ondelete="CASCADE"), index=True)
    build_id: Mapped[str]
    previous_build_id: Mapped[str | None]
    filename: Mapped[str]
    source_sha256: Mapped[str | None]
    cause: Mapped[str]
    changes: Mapped[list[dict[str, Any]]] = mapped_column(sa.JSON)
    failures: Mapped[list[str]] = mapped_column(sa.JSON, server_default="[]")
    evaluation_ids: Mapped[list[str]] = mapped_column(sa.JSON, server_default="[]")
    forced: Mapped[bool] = mapped_column(server_default=sa.false())
    undone: Mapped[bool] = mapped_column(default=False)
    moved_at: Mapped[datetime]


class JournalRow(Base):
    __tablename__ = "journal"

    serial: Mapped[int] = mapped_column(primary_key=True)
    build_id: Mapped[str] = mapped_column(sa.ForeignKey("builds.id"), index=True)
    kind: Mapped[str]
    text: Mapped[str]


class WorkerRow(Base):
    __tablename__ = "workers"

    serial: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    host: Mapped[str]
    offers: Mapped[list[dict[str, Any]]] = mapped_column(sa.JSON)
    """Its capabilities."""
    evaluates: Mapped[list[str] | None] = mapped_column(sa.JSON)
    """The queues of evaluations that it takes."""
    slots: Mapped[int]
    has_left: Mapped[bool] = mapped_column(default=False)
    seen_at: Mapped[datetime]


class LeftoverRow(Base):
    """Files that a crash could leave unlisted. Only what has such a row is ever cleared."""

    __tablename__ = "leftovers"

    serial: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(index=True)
    noted_at: Mapped[datetime]


class StateRow(Base):
    """One row, which every replica polls."""

    __tablename__ = "state"

    id: Mapped[int] = mapped_column(primary_key=True)
    revision: Mapped[int] = mapped_column(sa.BigInteger)
    swept_at: Mapped[datetime]
