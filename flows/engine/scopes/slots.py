"""How many items of one job may execute at once: the job's own slots, and those that a server lends it."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Slots:
    """`borrow` asks for one more slot, which comes as a call of `lend`. It is given back after one item."""

    def __init__(
        self, own: int, borrow: Callable[[], None] = lambda: None, give_back: Callable[[], None] = lambda: None
    ) -> None:
        self._own = own
        self._borrow, self._give_back = borrow, give_back
        self._lent = self._asked = self._closed = False
        #: How many items execute on a lent slot, and how many had theirs given back early.
        self._on_loan = self._without_slot = 0
        self._changed = threading.Condition()

    def take(self) -> Callable[[], None]:
        """Wait for a slot, and return the call that frees it."""
        with self._changed:
            while True:
                self._changed.wait_for(lambda: self._own or not self._without_slot)
                if not self._own and not self._asked:
                    self._asked = True
                    self._borrow()
                self._changed.wait_for(lambda: self._own or self._lent)
                if self._own:
                    self._own -= 1
                    return self._free_own
                self._lent = self._asked = False
                if not self._without_slot:
                    self._on_loan += 1
                    return self._free_lent
                # It was asked for before the items began to wait for a rate limit.
                self._give_back()

    def give_back_early(self) -> None:
        """The items only wait for a rate limit. No more is borrowed until they have ended, or all would be started."""
        with self._changed:
            for _ in range(self._on_loan):
                self._give_back()
            self._on_loan, self._without_slot = 0, self._without_slot + self._on_loan

    def lend(self) -> None:
        with self._changed:
            if self._closed:
                self._give_back()
            else:
                self._lent = True
                self._changed.notify()

    def close(self) -> None:
        """No more slots will be taken."""
        with self._changed:
            self._closed = True
            if self._lent:
                self._lent = False
                self._give_back()

    def _free_lent(self) -> None:
        with self._changed:
            if self._without_slot:
                self._without_slot -= 1
                self._changed.notify()
            else:
                self._on_loan -= 1
                self._give_back()

    def _free_own(self) -> None:
        with self._changed:
            self._own += 1
            self._changed.notify()
