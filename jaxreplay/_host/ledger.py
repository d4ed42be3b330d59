"""What a `Stateful` has taken from each client of a server.

It belongs to the `Stateful` and not to the server, so that every checkpoint has the numbers that
go with its rows, whoever saves it.
"""

from pathlib import Path
from typing import NamedTuple

from jaxreplay._common.disk import PathLike, local_path
from jaxreplay.saving._metadata import Metadata


class Account(NamedTuple):
    """One client's entry. The field names are keys in a checkpoint."""

    applied: int  # Each of its rows with a lower number has been added, or was dropped.
    envs: dict[int, int]  # The environment that it holds in each source.
    timeout: float  # The seconds of silence after which it loses those.


class Ledger:
    """Change it only under the `Stateful`'s lock. An account may be looked up without that.

    Attributes:
        is_served: Whether a server is using it.
        server_folder: Where that server keeps its checkpoint, if it has one.
        is_for_another_state: Whether the state was replaced, and the accounts were not.
    """

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}  # By client.
        self.is_served = False
        self.server_folder: Path | None = None
        self.is_for_another_state = False

    def applied(self, client: str) -> int:
        account = self.accounts.get(client)
        return 0 if account is None else account.applied

    def applied_by_client(self) -> dict[str, int]:
        return {client: account.applied for client, account in self.accounts.items()}

    def envs(self, client: str) -> dict[int, int]:
        account = self.accounts.get(client)
        return {} if account is None else account.envs

    def check_envs_are_free(self, source: int, envs: set[int]) -> None:
        """Raises if a server's client writes to one of these, since their steps would be mixed."""
        held = {account.envs.get(source) for account in self.accounts.values()}
        if taken := envs.intersection(held):
            raise ValueError(
                f"A client of the server writes to environment {min(taken)}, so nobody else may. "
                "Pass env= to add and to connect, with another for each writer."
            )

    def check_may_save_extras(self, path: PathLike) -> None:
        folder = self.server_folder
        if folder is not None and local_path(path).resolve() == folder.resolve():
            raise ValueError(
                f"{path} is the server's checkpoint, whose next save would delete the extras. "
                "Save them in another folder."
            )

    def to_json(self) -> Metadata:
        return {client: account._asdict() for client, account in self.accounts.items()}

    def load(self, saved: Metadata) -> None:
        """Takes a checkpoint's accounts, unless a server's clients are going on with these."""
        if self.is_served:
            return
        self.is_for_another_state = False
        self.accounts = {}
        for client, account in saved.items():
            envs = {int(source): env for source, env in account["envs"].items()}
            self.accounts[client] = Account(account["applied"], envs, account["timeout"])
