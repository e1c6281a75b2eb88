"""All that reaches a real site comes through here: consent, then policy, then the task, then the audit log."""

import hashlib
import hmac
import json
import shutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path

from fedstudy.data.cohort.mismatch import MismatchError
from fedstudy.data.cohort.splits import has_rare_class
from fedstudy.data.memory import Memory
from fedstudy.explain.pictures.gallery import PICTURES
from fedstudy.federation.cancel import cancellable
from fedstudy.federation.failure import FAULTS, OF_THE_MACHINE, REFUSALS, Code, Failure, RefusedError
from fedstudy.federation.remote import Begin, Done, End, Keep, Logged, Ready, Request, SharedModel, Tables
from fedstudy.federation.secure_sum import Mask, Masker
from fedstudy.federation.serving import Receipt, ServingSite, Terms, failure_of
from fedstudy.federation.trips.bundle import bundled, unbundled
from fedstudy.federation.wire import Message, WireError, decode, encode, other_version
from fedstudy.files import folder_name, write_whole
from fedstudy.hospital import ledger, peers
from fedstudy.hospital.consent.approval import (
    Approval,
    approved_plugins,
    approved_study,
    consent,
    folder_of,
    record_of,
    require_hub,
)
from fedstudy.hospital.consent.releases import audience
from fedstudy.hospital.guard import ENDED, Guard
from fedstudy.hospital.kit_files import ERRORS, STORES, identity
from fedstudy.hospital.log import audit
from fedstudy.hospital.policy import Policy, read_policy
from fedstudy.hospital.post.returns import Returns
from fedstudy.hospital.products import first_products
from fedstudy.hospital.site_data import CACHE, SiteData, TooNearError, open_site, read_site_data, site_data_key
from fedstudy.methods.method import Arm
from fedstudy.models.predictor import Predictor
from fedstudy.predict.held_out import PREDICTIONS, HeldOut
from fedstudy.predict.model_folder import save_model
from fedstudy.problems import StudyError, listing
from fedstudy.report.galleries import write_pictures
from fedstudy.study.rules import under_rules
from fedstudy.study.scope import outside_study
from fedstudy.study.study import Step, Study, Variant
from fedstudy.version import VERSION


@dataclass(frozen=True)
class _Context:
    """A request that consent and policy allow, with all that it is answered from."""

    request: Request
    approval: Approval
    policy: Policy
    study: Study
    variant: Variant
    site: ServingSite
    data: SiteData
    fingerprint: str  # of the data


@dataclass(frozen=True)
class _Prepared:
    """A reply that has not left yet."""

    release: Callable[[], bytes]
    is_outdated: Callable[[], bool] = field(default=lambda: False)


@dataclass
class _Lane:
    """What the site keeps for one lane of the hub's bundles, so that work which takes turns keeps its rows at hand."""

    memory: Memory = field(default_factory=Memory)
    opened_for: object = None
    site: ServingSite | None = None


class Handler:
    def __init__(self, kit: Path, tell: Callable[[str], None] = lambda text: None) -> None:
        """`tell` shows a line to the site's own staff."""
        self._kit, self._tell, self._identity = kit, tell, identity(kit)
        self._remember, self._plannings = Memory().remember, 0  # how often a hub has begun to plan a run
        self._lanes: dict[str, _Lane] = {}

    def handle(self, content: bytes, cancelled: Callable[[], bool] = lambda: False) -> bytes:
        """Returns the reply to a request, or a refusal. Nothing is returned until it has been logged."""
        if version := other_version(content):
            return self._other_version(version)
        parts = unbundled(content)
        self._lanes = {lane: self._lanes.get(lane) or _Lane() for lane in ("", *parts)}
        asked = parts or {"": content}
        prepared = {lane: self._prepare(part, self._lanes[lane], cancelled) for lane, part in asked.items()}
        # A reply may have waited minutes for the rest of its bundle, while a patient opted out or the policy changed.
        for lane, part in asked.items():
            if prepared[lane].is_outdated():
                prepared[lane] = self._prepare(part, self._lanes[lane], cancelled)
        replies = {lane: one.release() for lane, one in prepared.items()}
        return bundled(replies) if parts else replies[""]

    def _prepare(self, content: bytes, lane: _Lane, cancelled: Callable[[], bool]) -> _Prepared:
        """Does what a request asks."""
        request, receipt = None, Receipt()
        try:
            request = decode(content, [Request])
            peers = _look(request, receipt)
            self._plannings += receipt.task == Begin.__name__ and not request.run
            if receipt.task in (SharedModel.__name__, Tables.__name__):
                return _Prepared(partial(bytes, self._receive(request)))
            allowed = partial(self._context, request, receipt.task == Begin.__name__, lane)
            context = allowed()
            if receipt.task == End.__name__:
                return _Prepared(partial(bytes, self._end(context)))
            reply = self._answer(context, receipt, cancelled)
            release = partial(self._release, request, receipt, reply, _described(context, receipt, peers))
            return _Prepared(release, partial(_is_outdated, context.policy, context.fingerprint, allowed))
        except Exception as error:
            return _Prepared(partial(self._release, request, receipt, self._failure(error), {}))

    def _release(
        self, request: Request | None, receipt: Receipt, reply: Message, described: dict[str, object]
    ) -> bytes:
        """Logs a reply and returns its bytes, unless consent ended while its task or the rest of its bundle ran."""
        if request and not isinstance(reply, Failure):
            try:
                consent(self._kit, request.study, request.title)
            except Exception as error:
                reply, described = self._failure(error), {}
        answer = encode(reply)
        entry = audit.Entry(
            event="answered",
            study=request and request.study,
            run=(request and request.run) or None,
            variant=None if isinstance(reply, Failure) or not request else request.variant,
            arm=receipt.arm or None,
            task=receipt.task or None,
            release=receipt.release or None,
            masked=receipt.masked or None,
            size=len(answer),
            digest=hashlib.sha256(answer).hexdigest(),
        ).model_copy(update=described)
        if isinstance(reply, Failure):
            event = "refused" if reply.code in REFUSALS else "failed"
            entry = entry.model_copy(update={"event": event, "note": reply.code, "release": None, "masked": None})
        audit.append(self._kit, entry)
        return answer

    def _other_version(self, version: str) -> bytes:
        """Refuses a request unopened. Every release knows this refusal, and its header tells the hub this version."""
        mismatch = f"The hub runs fedstudy {version}, and this site runs {VERSION}."
        answer = encode(Failure(code="unknown-task"))
        digest = hashlib.sha256(answer).hexdigest()
        audit.append(self._kit, audit.Entry(event="refused", size=len(answer), digest=digest, note=mismatch))
        self._tell(f"Refused: {mismatch} Install the same version everywhere.")
        return answer

    def _answer(self, context: _Context, receipt: Receipt, cancelled: Callable[[], bool]) -> Message:
        request, record = context.request, record_of(self._kit, context.request.study)
        stamp = _stamp(record)

        def stopped() -> bool:
            if _stamp(record) != stamp:
                consent(self._kit, request.study, request.title)
            return cancelled()

        with cancellable(stopped):
            if receipt.task == Begin.__name__:
                return self._begin(context)
            if receipt.task == Keep.__name__:
                return self._keep(context, decode(request.message, [Keep]))
            return context.site.answer(request.message, receipt)

    def _context(self, request: Request, beginning: bool, lane: _Lane) -> _Context:
        kit = self._kit
        with _refusing_as("unreadable"):
            approval = consent(kit, request.study, request.title, request.plugins)
        with _refusing_as("policy-file"):
            policy = read_policy(kit)
        with approved_plugins(kit, approval):
            return self._allowed(request, beginning, approval, policy, lane)

    def _allowed(self, request: Request, beginning: bool, approval: Approval, policy: Policy, lane: _Lane) -> _Context:
        kit = self._kit
        with _refusing_as("unreadable"):
            study = self._remember("study", (approval.study, approval.approved), lambda: approved_study(kit, approval))
            require_hub(kit, approval)
        if conflict := self._remember(
            "conflict", (request.study, policy), lambda: next(policy.conflicts(study, approval.site), None)
        ):
            raise RefusedError(conflict.code, str(conflict))
        variant = next((one for one in study.variants if one.name == request.variant), None)
        if variant is None or approval.site not in variant.origin.sites:
            raise outside_study("it names another variant")
        if request.limits.stricter(policy.limits) != request.limits and (request.run or not beginning):
            raise RefusedError("stricter", "min_rows or min_count has been raised since this run began.")
        # A file is read again when it changes, so that a new opt-out holds at once. Any source is, for each new run.
        source, folder = approval.source, folder_of(kit, approval.study) / "runs" / request.run
        key = self._remember("site_data key", (request.study, variant.name), partial(site_data_key, variant))
        files = (key, source.digest(), *map(_stamp, source.files()), self._plannings)
        read = partial(read_site_data, variant, source, study, kit, policy.limits, answering=True)
        ruled = (request.study, variant.name, request.limits, request.steady)
        rule = partial(under_rules, variant, len(variant.training_sites), request.limits, request.steady)
        variant = self._remember("rules", ruled, rule)

        if (step := Step(*request.step)) != Step():
            selection = variant.selection
            if not (selection and selection.allows(step)):
                raise outside_study("it names another candidate")
            with _refusing_as("outside-study"):
                variant = lane.memory.remember("step", (*ruled, step), lambda: selection.at(step))
        with _refusing_as("unreadable"), _naming_columns(policy.limits.min_count):
            held = self._remember("site_data", (files, policy.limits), read)
            fingerprint = self._remember("fingerprint", (files, policy.limits), held.cohort.fingerprint)
        if request.run and request.fingerprint != fingerprint:
            raise RefusedError("data-changed", "The data or the opt-outs have changed since this run began.")

        def guarded(terms: Terms) -> Terms:
            guard = Guard(kit, request.study, request.run, variant.key, policy, fingerprint, folder, terms.admit)
            purpose = json.dumps(["noise", request.study, request.run, variant.key]).encode()
            secret, first = hmac.digest(self._identity, purpose, "sha256"), partial(first_products, kit, self._identity)
            keep = partial(self._held_out(request).keep, variant) if approval.predictions else None
            return replace(terms, admit=guard.admit, secret=secret, first_products=first, keep=keep)

        def opened() -> ServingSite:
            store = folder / STORES / folder_name(variant.key)
            # It outlasts the planning and each step of [select], so that one greeting serves a whole run.
            new = partial(Masker, self._identity, partial(self._pin, study.keys), approval.study)
            masker = self._remember(f"masker of {variant.name}", approval.study, new)
            pictures = folder_of(kit, approval.study) / PICTURES / folder_name(variant.name)
            return open_site(approval.site, variant, held.cohort, policy.limits, store, pictures, guarded, masker)

        wanted = (*ruled, variant.key, request.run, files, policy, approval.predictions)
        if not lane.site or lane.opened_for != wanted:
            lane.site = None
            alike = next((one.site for one in self._lanes.values() if one.site and one.opened_for == wanted), None)
            with _refusing_as("unreadable"):
                lane.site, lane.opened_for = alike.afresh() if alike else opened(), wanted
        return _Context(request, approval, policy, study, variant, lane.site, held, fingerprint)

    def _begin(self, context: _Context) -> Message:
        site, policy = context.site, context.policy
        if run := context.request.run:
            ledger.require_budget(self._kit, context.study, site.name, run, policy.max_epsilon)
            self._tell(f'Taking part in "{context.study.name}", variant {context.variant.name}.')
            if context.data.opt_outs:
                self._tell(str(context.data.opt_outs))
        holds_back = bool(context.data.held_back)
        return Ready(limits=policy.limits, rare_class=has_rare_class(site.cohort), holds_back=holds_back)

    def _keep(self, context: _Context, keep: Keep) -> Message:
        site, variant, arm = context.site, context.variant, context.site.arm(keep.arm, Arm)
        if not keep.name.startswith(f"recipe {arm.recipe_digest()}, "):
            raise outside_study("it names another model")
        models = folder_of(self._kit, context.approval.study) / "models"
        folder = models / folder_name(variant.key if arm.stage else variant.name) / folder_name(arm.name)
        predictor = site.store.read(keep.name, Predictor).of_trials(slice(1))
        origin = variant.origin.model_copy(update={"sites": {site.name: context.approval.source}})
        masks = site.cohort.records.has_masks
        trained_at = variant.training_sites if arm.method.personalises else [site.name]
        own = replace(variant, origin=origin)
        save_model(folder, own, arm, predictor, keep.trial, masks, trained_at, self._kit / CACHE)
        self._tell(f"This site's own model is in {folder}.")
        return Done()

    def _held_out(self, request: Request) -> HeldOut:
        return HeldOut(folder_of(self._kit, request.study) / PREDICTIONS / request.run)

    def _end(self, context: _Context) -> bytes:
        if context.request.run and (held_out := self._held_out(context.request)).folder.exists():
            lacking = held_out.gather(context.study)
            self._tell(f"This site's test predictions, which stay here, are in {held_out.folder}.")
            if lacking:
                why = "Those were not tested here, or were tested under an approval without --predictions."
                self._tell(f"They lack some or all trials of {listing(lacking)}. {why}")
        stores = context.site.store.folder.parent
        if context.request.run:
            write_whole(stores.parent / ENDED, b"")
            if stores.exists():
                shutil.rmtree(stores)
        self._remember, self._lanes = Memory().remember, {lane: _Lane() for lane in self._lanes}
        if page := write_pictures(folder_of(self._kit, context.approval.study) / PICTURES, context.study.name):
            self._tell(f"This site's pictures, which stay here, are in {page}.")
        self._tell(f'The run of "{context.study.name}" is complete.')
        entry = audit.Entry(event="ended", study=context.request.study, run=context.request.run)
        return encode(Logged(digest=audit.append(self._kit, entry)))

    def _receive(self, request: Request) -> bytes:
        """Takes in a part of a run's results. That reads no data, so it holds even if the data has changed since."""
        kinds: list[type[Message]] = [SharedModel, Tables]
        kit, sent = self._kit, decode(request.message, kinds)
        with _refusing_as("unreadable"):
            approval = consent(kit, request.study, request.title, request.plugins)
            require_hub(kit, approval)
        with approved_plugins(kit, approval):
            returns = Returns(kit, approval, approved_study(kit, approval), request.run)
            if isinstance(sent, SharedModel):
                returns.keep_model(request.variant, sent)
            elif isinstance(sent, Tables):
                folder = returns.keep_pages(sent)
                audit.append(kit, audit.Entry(event="received", study=request.study, run=request.run, note="results"))
                self._tell(f'The results of "{approval.title}" are in {folder}.')
        return encode(Done())

    def _pin(self, named: dict[str, str], peer: str, key: str) -> None:
        peers.require_named(peer, key, named)
        if peers.pin(self._kit, peer, key):
            audit.append(self._kit, audit.Entry(event="pinned", note=f"{peer}: {peers.fingerprint(key)}"))
            advice = "The study names it." if peer in named else "Compare it with theirs by phone."
            self._tell(f"Pinned the key of {peer}: {peers.fingerprint(key)}. {advice}")

    def _failure(self, error: Exception) -> Failure:
        failure = failure_of(error)
        if failure.code in ("cancelled", "stale-keys"):
            return failure
        with (self._kit / ERRORS).open("a", encoding="utf-8") as log:
            text = f"{error}\n" if isinstance(error, RefusedError) else traceback.format_exc()
            log.write(f"{datetime.now().astimezone().isoformat(timespec='seconds')} {failure.code}: {text}")
        # A service's output may be collected elsewhere, so an error's text is not printed.
        refused = failure.code in REFUSALS
        remedy = f" {FAULTS[failure.code][1]}" if failure.code in OF_THE_MACHINE else ""
        self._tell(
            f"Refused: {error}" if refused else f"A task failed ({failure.code}).{remedy} See {self._kit / ERRORS}."
        )
        return failure


def _look(request: Request, receipt: Receipt) -> int:
    """Notes a message that is for the handler itself. Returns among how many sites a sum is to be masked."""
    kinds: list[type[Message]] = [Begin, End, Keep, Mask, SharedModel, Tables]
    try:
        message = decode(request.message, kinds)
    except WireError:
        return 0
    if isinstance(message, Mask):
        return message.among.bit_count()
    receipt.task = type(message).__name__
    return 0


def _is_outdated(policy: Policy, fingerprint: str, allowed: Callable[[], _Context]) -> bool:
    """Whether a request would be refused if it came now, or be answered under another policy or from other data."""
    try:
        now = allowed()
    except Exception:
        return True
    return (now.policy, now.fingerprint) != (policy, fingerprint)


def _described(context: _Context, receipt: Receipt, peers: int) -> dict[str, object]:
    """Returns the words to log with a reply, since a later release may mean something else by its task's name."""
    if receipt.task == Begin.__name__:
        return {
            "patients": len(context.site.cohort.records.by_patient()[0]),
            "held_back": context.data.held_back or None,
            "opt_outs": context.data.opt_outs and str(context.data.opt_outs),
            "release": "summary",
            "leaves": Begin.leaves,
            "seen": audience(Receipt(release="summary"), context.variant, peers),
        }
    if not receipt.release:
        return {}
    leaves = receipt.held.format(**asdict(context.policy.limits))
    return {"leaves": leaves or None, "seen": audience(receipt, context.variant, peers)}


def _stamp(path: Path | str | None) -> tuple[int, int, int] | None:
    try:
        found = Path(path).stat() if path else None
    except OSError:
        return None
    return found and (found.st_ino, found.st_ctime_ns, found.st_size)


@contextmanager
def _naming_columns(min_count: int) -> Iterator[None]:
    """Tells the hub which columns do not fit the study, unless that would tell of a few patients."""
    try:
        yield
    except MismatchError as error:
        columns = [name for name, patients in error.patients.items() if patients >= min_count]
        raise RefusedError("other-coding", str(error), columns) from None


@contextmanager
def _refusing_as(code: Code) -> Iterator[None]:
    """Turns a StudyError into a refusal. Its text names the site's own files, so the hub is told only the code."""
    try:
        yield
    except StudyError as error:
        raise RefusedError("too-near" if isinstance(error, TooNearError) else code, str(error)) from None
