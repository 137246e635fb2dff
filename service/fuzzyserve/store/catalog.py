"""A model's list of versions, with their provenance, activation history and retention."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from fuzzyserve.errors import ConflictError, NotFoundError, PreconditionFailedError
from fuzzyserve.store.keys import TableKeys

MAX_LEARNED_VERSIONS = 1000
MAX_NOTE_LENGTH = 200

type CheckpointTrigger = Literal["requested", "scheduled"]


def parse_entity_tags(if_match: str) -> set[str]:
    return {tag.strip().strip('"') for tag in if_match.split(",")}


class Provenance(BaseModel, frozen=True):
    """The origin of a version's content.

    The defaults describe an upload. `None` stands for the version's own value.
    """

    upload: int | None = None  # the number of the upload that the content derives from
    original: TableKeys | None = None  # the table that holds that upload unchanged
    ancestors: dict[int, int] = {}  # by version number, the last revision that the content includes
    # Versions share this while each one's pinned rules supersede those of the one active before.
    pin_lineage: str | None = None
    is_demo: bool = False
    note: str | None = None  # the uploader's description, such as a file name

    def replace(self, **fields: object) -> Self:
        return self.model_copy(update=fields)


class RetentionPolicy(NamedTuple):
    """How many inactive versions are kept. Each type has its own quota."""

    max_versions: int  # of uploads, and separately of requested checkpoints
    max_scheduled_checkpoints: int
    learned_period: timedelta  # how long a version that has learned is exempt from the quota
    has_learned: Callable[[TableKeys], bool]


class Checkpoint(BaseModel, frozen=True):
    of: int  # the version that it is a copy of
    occasion: CheckpointTrigger


class ModelVersion(BaseModel, frozen=True):
    number: int
    uid: str  # unlike the number, never reused after a delete or a restore
    buckets: int
    kind: str
    sizes: dict[str, int]
    created: datetime
    checkpoint: Checkpoint | None = None  # cleared on activation, as it then learns
    restores: str | None = None  # the lineage of the lost table that it replaces
    provenance: Provenance = Provenance()
    last_active: datetime | None = None  # when it was last replaced as the active version

    @property
    def lineage(self) -> str:
        return self.restores or self.uid

    @property
    def checkpoint_trigger(self) -> CheckpointTrigger | None:
        return self.checkpoint.occasion if self.checkpoint else None

    @property
    def upload_number(self) -> int:
        return self.provenance.upload or self.number

    @property
    def pin_lineage(self) -> str:
        return self.provenance.pin_lineage or self.lineage

    def contains_revision(self, number: int, revision: int) -> bool:
        """Return whether this version is known to contain `revision` of version `number`."""
        return number == self.number or revision <= self.provenance.ancestors.get(number, 0)


class Rollout(BaseModel, frozen=True):
    """A candidate version that runs beside the active one."""

    id: str  # a change of `fraction` keeps it, and with it the results
    change_id: str
    version: int
    fraction: float  # of the requests that the candidate answers; 0 for a shadow
    migrates_pinned: bool
    started: datetime
    stop_reason: str | None = None


class VersionCatalog(BaseModel):
    name: str
    versions: list[ModelVersion] = []
    history: list[int] = []  # versions in the order of their activation; the last one is active
    last_number: int = 0
    # When the active version last changed, in Unix milliseconds. It decreases only by data loss.
    activation_time: int = 0
    policy_revision: int = 0
    policy_time: int = 0  # like `activation_time`
    has_policy: bool = False
    rollout: Rollout | None = None
    new_policy: str | None = Field(default=None, exclude=True)  # by `set_policy`; stored separately
    pruned_numbers: list[int] = Field(default=[], exclude=True)  # by `add_version`; not stored

    @property
    def active_version(self) -> ModelVersion | None:
        return self.get_version(self.history[-1]) if self.history else None

    @property
    def active_uid(self) -> str:
        return self.active_version.uid if self.active_version else ""

    @property
    def rollout_id(self) -> str:
        return self.rollout.id if self.rollout else ""

    @property
    def running_rollout(self) -> Rollout | None:
        return self.rollout if self.rollout and self.rollout.stop_reason is None else None

    @property
    def candidate_number(self) -> int | None:
        """The version in the running rollout."""
        return self.running_rollout.version if self.running_rollout else None

    def stop_rollout(self, rollout_id: str, reason: str) -> None:
        """Stop that rollout if it is running. Its results remain readable."""
        if self.running_rollout and self.rollout_id == rollout_id:
            self.rollout = self.running_rollout.model_copy(update={"stop_reason": reason})

    def get_table_keys(self, version: ModelVersion) -> TableKeys:
        return TableKeys(self.name, version.uid, version.buckets)

    def get_original_keys(self, version: ModelVersion) -> TableKeys:
        """Return the table of `version`'s upload. It exists only from the first commit on."""
        return version.provenance.original or self.get_table_keys(version).original

    def get_referenced_tables(self) -> set[TableKeys]:
        """Return every table that any version needs."""
        return {
            *map(self.get_table_keys, self.versions),
            *map(self.get_original_keys, self.versions),
        }

    def derive_provenance(self, source: ModelVersion, revision: int) -> Provenance:
        """Return the provenance of a copy of `source` at `revision`; 0 is the original upload."""
        return source.provenance.replace(
            upload=source.upload_number,
            original=self.get_original_keys(source) if revision else None,
            ancestors=source.provenance.ancestors | {source.number: revision} if revision else {},
            pin_lineage=source.pin_lineage,
        )

    def has_lineage(self, lineage: str) -> bool:
        return any(version.lineage == lineage for version in self.versions)

    def set_policy(self, revision: int, time: int, document: str) -> None:
        """An empty `document` deletes the policy."""
        self.policy_revision, self.policy_time = revision, time
        self.has_policy = bool(document)
        self.new_policy = document

    def check_exists(self) -> None:
        if not self.versions:
            raise NotFoundError(f"there is no model named {self.name!r}", "name")

    def get_version(self, number: int | None) -> ModelVersion:
        """Return the version `number`, or the active one if that is `None`."""
        self.check_exists()
        if number is None and not self.history:
            raise NotFoundError(f"the model {self.name!r} has no active version", "version")
        requested_number = self.history[-1] if number is None else number
        for version in self.versions:
            if version.number == requested_number:
                return version
        stored_numbers = ", ".join(str(version.number) for version in self.versions)
        raise NotFoundError(
            f"{self.name!r} has no version {number}; it has {stored_numbers}", "version"
        )

    def get_previous_version(self) -> ModelVersion:
        self.check_exists()
        if len(self.history) < 2:
            raise ConflictError(f"the model {self.name!r} has no earlier version to go back to")
        return self.get_version(self.history[-2])

    def check_if_match(self, if_match: str | None) -> None:
        """Check an If-Match header, whose tags are version numbers, against the active one.

        The tag 0 stands for no active version.
        """
        if if_match is None:
            return
        matching_tags = {"*", str(self.history[-1])} if self.history else {"0"}
        if not parse_entity_tags(if_match) & matching_tags:
            active = self.history[-1] if self.history else "none"
            raise PreconditionFailedError(
                f"If-Match failed: the active version is {active}", "If-Match"
            )

    def replace_version(self, version: ModelVersion) -> None:
        """Replace the version that has the same number as `version`."""
        self.versions = [
            version if other.number == version.number else other for other in self.versions
        ]

    def activate_version(self, version: ModelVersion) -> None:
        self._record_deactivation()
        self.replace_version(version.model_copy(update={"checkpoint": None}))
        self.history = [number for number in self.history if number != version.number]
        self.history.append(version.number)

    def roll_back(self) -> None:
        self._record_deactivation()
        self.history.pop()

    def _record_deactivation(self) -> None:
        self.rollout = None
        if self.active_version:
            self.replace_version(
                self.active_version.model_copy(update={"last_active": datetime.now(UTC)})
            )

    def add_version(
        self, version: ModelVersion, activate: bool, retention: RetentionPolicy
    ) -> None:
        """Append `version`, and prune the oldest of its type beyond their quota.

        The active version, the rollback target, a candidate and `version` are never pruned.
        """
        self.versions.append(version)
        self.last_number = version.number
        if activate:
            self.activate_version(version)
        quota = (
            retention.max_scheduled_checkpoints
            if version.checkpoint_trigger == "scheduled"
            else retention.max_versions
        )
        inactive = [
            other.number
            for other in self.versions
            if other.checkpoint_trigger == version.checkpoint_trigger
            and other.number not in self.history[-1:]
        ]
        if version.checkpoint is None:  # a checkpoint's examples are also in its source
            protected = self._find_protected_versions(set(inactive), retention)
            if len(protected) > MAX_LEARNED_VERSIONS and not version.restores:
                raise ConflictError(
                    f"the model {self.name!r} has reached the limit of {MAX_LEARNED_VERSIONS:,} "
                    "inactive versions with learned examples; delete one with "
                    f"DELETE /admin/models/{self.name}/versions/NUMBER"
                )
            inactive = [number for number in inactive if number not in protected]
        kept_numbers = (version.number, self.candidate_number, *self.history[-2:])
        prunable = [number for number in inactive if number not in kept_numbers]
        pruned = prunable[: max(0, len(inactive) - quota)]
        self.remove_versions(pruned)
        self.pruned_numbers += pruned

    def _find_protected_versions(self, numbers: set[int], retention: RetentionPolicy) -> set[int]:
        """Return those of `numbers` that have learned examples and were recently active."""
        now = datetime.now(UTC)
        protected = set()
        for version in [other for other in self.versions if other.number in numbers]:
            last_active = version.last_active or now  # if unknown, the period starts here
            is_recent = now - last_active < retention.learned_period
            if is_recent and retention.has_learned(self.get_table_keys(version)):
                if version.last_active is None:
                    self.replace_version(version.model_copy(update={"last_active": now}))
                protected.add(version.number)
        return protected

    def remove_versions(self, numbers: list[int]) -> None:
        self.versions = [other for other in self.versions if other.number not in numbers]
        self.history = [number for number in self.history if number not in numbers]
        if self.rollout and self.rollout.version in numbers:
            self.rollout = None
