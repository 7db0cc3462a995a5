"""One training run: everything that can be checked without the weights, and then the work."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean

import msgspec
import torch

from druthers.errors import InputError, require
from druthers.models.chat import Tokens
from druthers.models.devices import best_device, out_of_memory_says, usual_precision
from druthers.models.loading import LocalModel
from druthers.progress import notice
from druthers.ranks import is_leader, rank
from druthers.records import digest
from druthers.training import kto, team
from druthers.training.batches import Step, distinct_sequences, plan_steps
from druthers.training.checkpoint import save_adapter
from druthers.training.data import Data, by_reason, no_usable_row
from druthers.training.engine import Engine
from druthers.training.examples import Example, Tokeniser, get_prompt_ids
from druthers.training.loop import Loop, warmup_steps
from druthers.training.lora import continued, target_layers
from druthers.training.memory import choose_token_budget, peak_megabytes
from druthers.training.results import Metrics, TrainResult
from druthers.training.settings import Settings, option
from druthers.training.tracking import tracking

Trained = tuple[TrainResult, Callable[[Path], None]]

REFERENCE_CACHE = ".reference"
LARGE_FALL = 0.5  # in the chosen answers' log-probability per token: their perplexity is up by two thirds


class Run:
    def __init__(
        self,
        model: str,
        adapter: str | None,
        settings: Settings,
        training: Data,
        held_out: Data,
        chat_template: str | None = None,
    ) -> None:
        self._local = local = LocalModel(
            model, adapter, rewards=settings.loss == "reward", chat_template=chat_template
        )
        lora = continued(adapter) if adapter else {}
        targets = target_layers(local.skeleton(), lora.pop("lora_targets", settings.lora_targets))
        local.check_adapter()
        started = time.perf_counter()
        max_length = min(settings.max_length or local.context, local.context)
        tokenise = Tokeniser(local.chat, max_length)
        self._groups, self.warnings = tokenise(training.items, training.dropped), list[str]()
        if not self._groups:
            raise no_usable_row(training, settings.loss)
        self._validation = _unseen(tokenise(held_out.items, held_out.dropped), self._groups, held_out)
        self._dropped = training.dropped.copy()
        self._dropped.update({f"validation_{reason}": count for reason, count in held_out.dropped.items()})
        sequences = [each for group in self._groups + self._validation for each in distinct_sequences(group)]
        if max(max(each.ids) for each in sequences) >= local.vocabulary:
            raise InputError(
                model, "its tokenizer has tokens that its weights lack", "Use a matching pair of them"
            )
        self._steps = plan_steps(self._groups, settings)
        if settings.loss == "kto":
            sequences += self._add_mismatches(settings.batch_size, max_length)
            terms = kto.balance_classes(settings.terms, self._groups, training.name)
            settings = msgspec.structs.replace(settings, terms=terms)
        settings = msgspec.structs.replace(
            settings,
            **lora,
            lora_targets=tuple(targets),
            precision=settings.precision or usual_precision(),
            max_length=max(len(each.ids) for each in sequences),  # what memory and windows must fit
        )
        token_budget = settings.token_budget or choose_token_budget(local.skeleton(), settings, best_device())
        self._settings = settings = msgspec.structs.replace(settings, token_budget=token_budget)
        self._check(training, held_out)
        self._seconds = time.perf_counter() - started
        self.description = {
            "model": model,
            "adapter": adapter,
            **msgspec.structs.asdict(settings),
            "max_length": max_length,
        }
        if self._dropped:
            notice(f"Left out: {by_reason(self._dropped)}.")
        if tokenise.moved:
            self._warn(
                f"For {tokenise.moved:,} answers, the prompt's last tokens differ from generation's. "
                "They are trained on as the chat template and tokenizer join them."
            )

    def _add_mismatches(self, batch_size: int, max_length: int) -> list[Tokens]:
        """Returns the sequences that were added."""
        self._steps = [kto.add_mismatches(step, self._groups, batch_size, max_length) for step in self._steps]
        if self._validation:
            self._validation = kto.add_mismatches(self._validation, self._validation, batch_size, max_length)
        groups = chain(self._validation, *self._steps)
        return [sequence for group in groups for example in group for sequence in example.mismatched]

    @contextmanager
    def trained(self, out: Path, tracker: str | None) -> Iterator[Trained]:
        """Yield the result and a function that saves the adapter. Only then does the checkpoint go."""
        team.join()
        with peak_megabytes(best_device()) as peak:
            yield from self._train(out, tracker, peak)

    def _train(self, out: Path, tracker: str | None, peak: Callable[[], float]) -> Iterator[Trained]:
        settings, local = self._settings, self._local
        with out_of_memory_says(_less_memory(settings, loading=True)):
            weights = local.load_base(str(settings.precision), settings.bits)
        out.mkdir(parents=True, exist_ok=True)
        folder = out / f"checkpoint-{digest([local.version, settings, self._groups, self._validation])[:8]}"
        for other in sorted(set(out.glob("checkpoint-*")) - {folder}):
            notice(f"{other} is of a run with other settings, data or weights. It is left alone.")
        started = time.perf_counter()
        with torch.random.fork_rng(), out_of_memory_says(_less_memory(settings, loading=False)):
            torch.manual_seed(settings.seed)
            engine = Engine(
                weights,
                settings,
                local.adapter,
                local.version,
                out / f"{REFERENCE_CACHE}{rank() or ''}",
                local.chat_template,
            )
            with closing(engine), tracking(tracker if is_leader() else None, out, self.description) as track:
                loop = Loop(engine, self._steps, self._validation, folder)
                kept = loop.run(track, peak)
        seconds, history = self._seconds + time.perf_counter() - started, loop.state.history
        learning = [metrics for metrics in history if metrics.split == "train"]
        self._warn_of_a_fall(learning)
        taken = self._steps[loop.resumed_after : loop.state.step]
        yield (
            TrainResult(
                out=str(out),
                loss=settings.loss,
                pairs=sum(map(len, self._groups)),
                validation_pairs=sum(map(len, self._validation)),
                dropped=dict(self._dropped),
                steps=loop.state.step,
                resumed_after=loop.resumed_after,
                kept_step=kept,
                first_loss=learning[0].loss,
                final_loss=learning[-1].loss,
                trainable_parameters=sum(parameter.numel() for parameter in engine.parameters),
                seconds=seconds,
                pairs_per_second=sum(len(group) for step in taken for group in step) / seconds,
                device=weights.device.type,
                precision=str(settings.precision),
                warnings=self.warnings,
                history=history,
            ),
            partial(save_adapter, engine),
        )
        loop.checkpoint.remove()

    def _check(self, training: Data, held_out: Data) -> None:
        settings, steps = self._settings, len(self._steps)
        require(
            warmup_steps(steps, settings) < steps,
            "--warmup",
            settings.warmup,
            f"less than the run's {steps} steps",
        )
        paired = bool(training.items[0].pairs)
        if held_out.items and bool(held_out.items[0].pairs) != paired:
            raise InputError(
                held_out.name, "only one of the two files holds pairs", "Give both the same kind of row"
            )
        if settings.curriculum and not (paired and all(e.score is not None for g in self._groups for e in g)):
            remedy = "Give pairs that all have a `score_delta`, as `druthers build` writes them"
            raise InputError("--curriculum", "the score gaps are not known", remedy)
        wants = {
            "patience": settings.patience,
            "validate_every": settings.validate_every,
            "keep": settings.keep == "best",
        }
        for name in (name for name, wanted in wants.items() if wanted and not self._validation):
            cause = f"there is nothing to validate on ({by_reason(held_out.dropped) or 'no rows'})"
            raise InputError(
                option(name), cause, "Give --validation, with prompts that training does not have"
            )

    def _warn_of_a_fall(self, learning: list[Metrics]) -> None:
        """Over the last tenth of the run: from the reference or, without one, from the first tenth."""
        if learning[0].rejected_logprob is None:
            return
        tenth = max(1, len(learning) // 10)
        first, last = learning[:tenth], learning[-tenth:]
        fall = -fmean(metrics.chosen_change or 0 for metrics in last)
        if learning[0].chosen_change is None and tenth > 1:
            fall = fmean(
                (a.chosen_logprob or 0) - (b.chosen_logprob or 0) for a, b in zip(first, last, strict=True)
            )
        if fall > LARGE_FALL:
            self._warn(
                f"The chosen answers' log-probability fell by {fall:.2f} a token, which "
                "often spoils a model. Add the SFT term with --sft-weight 1, or lower --learning-rate."
            )

    def _warn(self, warning: str) -> None:
        self.warnings.append(warning)
        notice(warning)


def _unseen(validation: Step, training: Step, held_out: Data) -> Step:
    """A prompt that training has too would make the best checkpoint the one that has memorised most."""

    def list_prompts(example: Example) -> list[tuple[int, ...]]:
        return list(map(get_prompt_ids, example.sides))

    trained_prompts = {ids for group in training for example in group for ids in list_prompts(example)}
    unseen_groups = []
    for group in validation:
        if examples := [example for example in group if trained_prompts.isdisjoint(list_prompts(example))]:
            unseen_groups.append(examples)
    if leaked := sum(map(len, validation)) - sum(map(len, unseen_groups)):
        held_out.dropped["also_in_training"] = leaked
    return unseen_groups


def _less_memory(settings: Settings, loading: bool) -> str:
    options = {
        "--checkpointing": not (loading or settings.checkpointing),
        f"a --token-budget under {settings.token_budget}": not loading
        and (settings.token_budget or 0) > (settings.max_length or 0),
        "--precision bf16": settings.precision == "fp32",
        "--bits 4": settings.bits != 4,
        f"a --max-length under {settings.max_length}": not loading,
        "a smaller model": True,
    }
    return "Try, in this order: " + ", ".join(name for name, helps in options.items() if helps)
