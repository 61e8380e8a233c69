"""The terminal chat.

Input is read outside Trio, so that line editing and Ctrl-C work as in a shell. Each operation on
the server has its own `trio.run`.
"""

import contextlib
import json
import os
import secrets
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, TypeVar

import click
import trio

from trioflux.client.records import SessionState
from trioflux.client.screen import Screen, format_tool_call
from trioflux.client.sessions import Client, RemoteSession, open_client
from trioflux.client.stream import Stream
from trioflux.core import frames
from trioflux.core.errors import Conflict, NotFound, TriofluxError, Unauthorized
from trioflux.core.frames import Frame

T = TypeVar("T")
StreamOpener = Callable[[RemoteSession], AbstractAsyncContextManager[Stream]]

_STOP_TIMEOUT_SECONDS = 5
_SESSION_POLL_SECONDS = 0.05
_MAX_LINE_BYTES = 64 * 1024


class TerminalChat:
    """The `trioflux chat` loop, on the session `session_id` or on a new one.

    The files at `attachment_paths` go with the first message, and `context` with every message.
    """

    def __init__(
        self,
        url: str,
        token: str | None,
        session_id: str | None,
        attachment_paths: Sequence[Path] = (),
        context: Any = None,
    ) -> None:
        self._attachment_paths = attachment_paths
        self._attachment_ids: list[str] = []
        self._context = context
        self._has_steered = False
        self._url = url
        self._token = token
        self._session_id = session_id or ""
        self._screen = Screen()
        self._is_interactive = sys.stdin.isatty()
        self._has_failed = False

    def run(self) -> int:
        """Chat until the input ends, and return the exit status.

        Raises `click.ClickException` if piped input leaves an interrupt unanswered.
        """
        state = self._run_with_client(self._open_session)
        for path in self._attachment_paths:
            self._attach_file(path)
        if self._is_interactive:
            with contextlib.suppress(ImportError):  # Windows has built-in line editing
                import readline  # noqa: F401
            self._screen.write_line(
                "Ctrl-C stops an answer, Ctrl-D quits. Commands: /attach PATH, /title TEXT, /state",
                dim=True,
            )
        with contextlib.suppress(EOFError):
            if state.status == "running" and state.turn_id:
                self._resolve_interrupts(self._read_turn(state.turn_id, RemoteSession.attach))
            else:
                self._resolve_interrupts(state.interrupt)
            while True:
                if (line := self._read_line("> ")) is None:
                    self._screen.write_line("Ctrl-D quits.", dim=True)
                elif line and not (self._is_interactive and self._run_command(line)):
                    self._resolve_interrupts(self._send_message(line))
        if self._is_interactive:
            click.echo()
        # With piped input, the exit status reports whether any turn failed.
        return int(self._has_failed and not self._is_interactive)

    async def _open_session(self, client: Client) -> SessionState:
        if self._session_id:
            return await client.session(self._session_id).info()
        await client.get_user()  # a wrong URL or token fails before the first prompt
        return SessionState("")

    def _run_command(self, line: str) -> bool:
        """Run `line` if it is a command, and return whether it was one."""
        command, _, argument = line.partition(" ")
        try:
            if command == "/attach":
                self._attach_file(Path(os.path.expanduser(argument.strip().strip("'\""))))
            elif command in ("/title", "/state") and not self._session_id:
                self._screen.write_line("Send a message first.", fg="red")
            elif command == "/title":
                self._run_with_client(lambda c: c.session(self._session_id).update(title=argument))
            elif command == "/state":
                state = self._run_with_client(lambda c: c.session(self._session_id).get_state())
                self._screen.write_line(json.dumps(state, ensure_ascii=False, indent=2))
            else:
                return False
        except (OSError, TriofluxError) as error:
            self._screen.write_line(str(error), fg="red")
        return True

    def _attach_file(self, path: Path) -> None:
        data = path.read_bytes()
        info = self._run_with_client(lambda client: client.files.upload(data, name=path.name))
        self._attachment_ids.append(info.id)

    def _send_message(self, line: str) -> dict[str, Any] | None:
        turn_id = secrets.token_hex(12)

        @contextlib.asynccontextmanager
        async def open_stream(session: RemoteSession) -> AsyncIterator[Stream]:
            async with session.stream(
                line,
                self._attachment_ids,
                turn_id=turn_id,
                context=self._context,
                stop_on_cancel=False,
            ) as stream:
                self._attachment_ids = []
                if self._is_interactive and not self._session_id:
                    self._screen.write_line(f"Session {session.id}", dim=True)
                yield stream

        return self._read_turn(turn_id, open_stream)

    def _resolve_interrupts(self, interrupt: dict[str, Any] | None) -> None:
        """Prompt for an answer to each interrupt, until none is pending or Ctrl-C is pressed."""
        while interrupt and (answer := self._prompt_for_answer(interrupt)):
            answered_id = interrupt["interrupt_id"]
            interrupt = self._send_answer(interrupt, answer)
            if interrupt and interrupt["interrupt_id"] == answered_id:
                self._exit_if_piped("the decision was not applied")
                if "error" in answer:  # no prompt precedes this answer, so a retry would loop
                    return

    def _exit_if_piped(self, cause: str) -> None:
        """Exit if input is piped: on a second prompt, an unrelated "yes" could approve the call."""
        if not self._is_interactive:
            raise click.ClickException(
                f"a tool call needs an answer, but {cause}. No further input was sent."
                f" Continue with --session {self._session_id}"
            )

    def _send_answer(
        self, interrupt: dict[str, Any], answer: dict[str, Any]
    ) -> dict[str, Any] | None:
        turn_id = interrupt["interrupt_id"]
        return self._read_turn(
            turn_id,
            lambda session: session.resume(turn_id, stop_on_cancel=False, **answer),
            interrupt,
        )

    def _prompt_for_answer(self, interrupt: dict[str, Any]) -> dict[str, Any] | None:
        """Return the arguments for `RemoteSession.resume`, or None after Ctrl-C."""
        call = interrupt["tool_call"]
        if interrupt.get("kind") != "client_tool":
            return self._prompt_for_decision(call)
        if call["name"] != "ask_user":
            return {"error": f"the terminal chat cannot run the client tool {call['name']}"}
        self._screen.write_line(str(call["arguments"].get("question", "")), fg="yellow")
        choices = call["arguments"].get("choices")
        numbered = (
            {str(n): c for n, c in enumerate(choices, 1)} if isinstance(choices, list) else {}
        )
        for number, choice in numbered.items():
            self._screen.write_line(f"{number}. {choice}", fg="yellow")
        while (text := self._read_answer("Answer: ")) == "":
            pass
        if text is None:
            return None
        # A choice that is itself a number takes precedence over the numbering.
        return {"result": text if text in numbered.values() else numbered.get(text, text)}

    def _prompt_for_decision(self, call: dict[str, Any]) -> dict[str, Any] | None:
        self._screen.write_line(f"Allow {format_tool_call(call)}?", fg="yellow")
        while (answer := self._read_answer("[y]es, [n]o[: reason] or [e]dit: ")) is not None:
            if answer.lower() in ("y", "yes"):
                return {"decision": "approve"}
            word, _, reason = answer.partition(":")
            if word.strip().lower() in ("n", "no"):
                return {"decision": "reject", "reason": reason.strip() or None}
            if answer.lower() not in ("e", "edit"):
                self._exit_if_piped(f"the next line is {answer[:80]!r}, not yes, no or edit")
            elif text := self._read_answer("Arguments as JSON: "):
                with contextlib.suppress(ValueError):
                    if isinstance(arguments := json.loads(text), dict):
                        return {"decision": "approve", "modified_args": arguments}
                self._exit_if_piped("the edited arguments are not a JSON object")
                self._screen.write_line("That is not a JSON object.", fg="red")
        self._screen.write_line("Not run. Your next message rejects it.", dim=True)
        return None

    def _read_answer(self, prompt: str) -> str | None:
        """Like `_read_line`, but for piped input skip blank lines and treat EOF as an error."""
        try:
            while (answer := self._read_line(prompt)) == "" and not self._is_interactive:
                pass
        except EOFError:
            self._exit_if_piped("the input has ended")
            raise
        return answer

    def _read_line(self, prompt: str) -> str | None:
        """Return one line of input, or None after Ctrl-C."""
        try:
            return input(prompt if self._is_interactive else "").removeprefix("\ufeff").strip()
        except KeyboardInterrupt:
            if not self._is_interactive:
                raise
            click.echo()
            return None

    def _read_turn(
        self,
        turn_id: str,
        open_stream: StreamOpener,
        pending_interrupt: dict[str, Any] | None = None,
    ) -> dict[str, Any] | None:
        """Display a turn, and return the pending interrupt's payload, if any."""
        try:
            return self._run_with_client(
                lambda client: self._stream_turn(client, turn_id, open_stream)
            )
        except TriofluxError as error:
            self._has_failed = True
            self._screen.write_line(f"[{error.code}] {error.message}", fg="red")
            # Only `NotFound` and `Conflict` mean that the interrupt is no longer pending.
            return None if isinstance(error, NotFound | Conflict) else pending_interrupt
        finally:
            self._screen.end_line()

    async def _stream_turn(
        self, client: Client, turn_id: str, open_stream: StreamOpener
    ) -> dict[str, Any] | None:
        session = client.session(self._session_id) if self._session_id else client.prepare_session()
        last_frame: Frame | None = None
        failure: TriofluxError | None = None
        frame_count = 0

        steering_lock = trio.Lock()

        async def read_stream(stream_context: AbstractAsyncContextManager[Stream]) -> str | None:
            """Display a stream. Return its last event id, or None if it had no frames."""
            nonlocal last_frame, frame_count, turn_id
            previous_count = frame_count
            async with stream_context as stream:
                self._session_id = session.id
                if stream.turn_id and not stream.ended:
                    turn_id, last_frame = stream.turn_id, None
                async for last_frame in stream:
                    frame_count += 1
                    self._screen.show_frame(last_frame)
            return stream.last_event_id if frame_count > previous_count else None

        async def read_frames(scope: trio.CancelScope) -> None:
            nonlocal failure
            try:
                cursor = await read_stream(open_stream(session))
                # A steering message that was too late for its turn starts the next one.
                while last_frame and last_frame.type != frames.INTERRUPT:
                    async with steering_lock:
                        if not (cursor and self._has_steered):
                            self._has_steered = False
                            break
                    cursor = await read_stream(session.attach(cursor))
            except TriofluxError as error:
                failure = error
            async with steering_lock:
                scope.cancel()

        with trio.open_signal_receiver(signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(read_frames, nursery.cancel_scope)
                if self._is_interactive and sys.platform != "win32":
                    nursery.start_soon(self._send_steering_lines, session, steering_lock)
                await anext(signals)
                nursery.cancel_scope.cancel()
            if failure is None and not (last_frame and last_frame.is_terminal):
                await self._stop_turn(session, turn_id)
                self._session_id = session.id
                await _discard_signals(signals)
        if failure:
            raise failure
        self._has_failed |= last_frame is not None and last_frame.type == frames.ERROR
        if last_frame and last_frame.type == frames.INTERRUPT:
            return dict(last_frame.payload)
        if session.id and (last_frame is None or (last_frame.is_terminal and frame_count == 1)):
            # A turn that was stopped before it started leaves the earlier interrupt pending.
            with trio.move_on_after(_STOP_TIMEOUT_SECONDS):
                return (await session.info()).interrupt
        return None

    async def _send_steering_lines(self, session: RemoteSession, lock: trio.Lock) -> None:
        """Send each line that is entered during a turn as a steering message, holding `lock`."""
        while True:
            await trio.lowlevel.wait_readable(sys.stdin.fileno())
            if not session.id:  # the line stays in the terminal's buffer until the session exists
                await trio.sleep(_SESSION_POLL_SECONDS)
                continue
            async with lock:
                if not (data := os.read(sys.stdin.fileno(), _MAX_LINE_BYTES)):
                    return
                if line := data.decode(sys.stdin.encoding, "replace").strip():
                    try:
                        async with session.stream(
                            line, if_busy="steer", context=self._context, stop_on_cancel=False
                        ):
                            self._has_steered = True
                    except TriofluxError as error:
                        self._screen.write_line(f"[{error.code}] {error.message}", fg="red")

    async def _stop_turn(self, session: RemoteSession, turn_id: str) -> None:
        with trio.move_on_after(_STOP_TIMEOUT_SECONDS):
            await session.stop(turn_id)
            self._screen.write_line("[stopped]", dim=True)
            return
        self._screen.write_line("The stop did not reach the server.", fg="red")

    def _run_with_client(self, operation: Callable[[Client], Awaitable[T]]) -> T:
        async def run_operation() -> T:
            async with open_client(self._url, token=self._token) as client:
                return await operation(client)

        while True:
            try:
                return trio.run(run_operation)
            except Unauthorized as error:
                if not self._is_interactive:
                    raise Unauthorized(f"{error.message}: use --token or TRIOFLUX_TOKEN") from None
                self._screen.write_line(error.message, fg="yellow")
                self._token = click.prompt("Token", hide_input=True)


async def _discard_signals(signals: AsyncIterator[int]) -> None:
    """Consume repeated SIGINTs, which would otherwise terminate the program."""
    with trio.move_on_after(0.01):
        async for _ in signals:
            pass
