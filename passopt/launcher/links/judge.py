"""Linking objects in the place of LTO's own, to learn whether they give the same program and at what size."""

import re
import threading
from collections.abc import Sequence

from passopt.errors import PassoptError
from passopt.launcher.links.image import Image
from passopt.launcher.links.lld import Lld
from passopt.launcher.links.modules import failure_of
from passopt.launcher.links.overflow import TOO_LARGE, fails_for_size
from passopt.launcher.links.relinker import Relinker
from passopt.launcher.results import LinkFails

_DIAGNOSTIC = re.compile(r"^\S+: warning: .*\n(?:(?!\S+: (?:warning|error): ).*\n)*", re.MULTILINE)


class Judge:
    """Compares links of other objects with the user's own. It is safe to call from many threads.

    Raises PassoptError unless lld's own `objects` give the `baseline` again, and it fails for its size at worst.
    In that case, the options `lenient` make it link.
    """

    def __init__(
        self, lld: Lld, relinker: Relinker, baseline: Image, objects: Sequence[bytes], lenient: Sequence[str]
    ) -> None:
        self.relinker, self.baseline, self._lock = relinker, baseline, threading.Lock()
        self._verdicts: dict[bytes, int | str] = {}
        run = relinker.link(objects)
        self.overflows, self._options = run.failed, lenient if run.failed else ()
        if run.failed and (not fails_for_size(run) or (run := relinker.link(objects, *lenient)).failed):
            raise failure_of(run)
        control = relinker.image(run)
        if control.fingerprint != baseline.fingerprint or control.difference_from(baseline):
            raise PassoptError("lld's own code does not link alike from another file: the script may name its objects")
        # The last link repeats what the linker has to say, but not what LTO had.
        own = (each for each in _DIAGNOSTIC.findall(baseline.messages) if ".lto." not in each)
        self.warnings = "".join(each for each in own if each not in control.messages and not TOO_LARGE.search(each))
        if self.warnings and any(word.lstrip("-") == "fatal-warnings" for word in lld.words):
            raise LinkFails("the link fails: LTO gives a warning, and warnings are fatal")

    def verdict(self, content: bytes) -> int | str:
        """Return the bytes of the image that an object gives, or how it fails. It may overflow if the baseline does."""
        with self._lock:
            if content not in self._verdicts:
                run = self.relinker.link([content], *self._options)
                if run.failed:
                    self._verdicts[content] = next(iter(run.errors), "lld failed")[:200]
                else:
                    image = self.relinker.image(run)
                    self._verdicts[content] = image.difference_from(self.baseline) or image.size
            return self._verdicts[content]

    def fits(self, content: bytes) -> bool:
        """Return whether an object that has a size links with no error, its regions and assertions included."""
        return not (self.overflows and self.relinker.link([content]).failed)
