"""The base class of models served over HTTP: building, sending and retrying requests."""

import logging
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import httpx
import trio

from trioflux.core.encoding import encode_json
from trioflux.core.errors import ConfigError, UpstreamError
from trioflux.models.base import Model
from trioflux.models.decoding import Decoder
from trioflux.models.error_classification import get_backoff_seconds, redact_error
from trioflux.models.errors import ContextOverflow, Refused, RequestRejected, RetryableError
from trioflux.models.http.connection_manager import ConnectionManager, open_connection_manager
from trioflux.models.http.endpoint import Endpoint
from trioflux.models.http.idle_timeout import IdleTimeout
from trioflux.models.http.request_body import make_body_cancel_safe
from trioflux.models.http.request_fallback import RequestFallback
from trioflux.models.http.response_stream import ResponseStream
from trioflux.models.http.transport import CONNECT_TIMEOUT_SECONDS
from trioflux.models.output import Output
from trioflux.models.prompt import Prompt, Reply
from trioflux.session.turn import Turn
from trioflux.tasks.read_throttle import open_read_throttle

logger = logging.getLogger("trioflux")

# No read timeout, because keep-alive comments would reset it. `IdleTimeout` counts events.
_TIMEOUT = httpx.Timeout(None, connect=CONNECT_TIMEOUT_SECONDS)
_EXTENSIONS = {"timeout": _TIMEOUT.as_dict()}


class RemoteModel(Model):
    """A model served over HTTP.

    Args:
        name: The model's name in the provider's API.
        base_url: The API's URL, up to and including `/v1`. The default is the provider's.
        api_key: The default is TRIOFLUX_MODEL_KEY, or else the provider's environment variable.
        extra: Fields to add to each request's JSON. A value of None removes a default field.
        headers: Headers to add to each request.
        max_retries: The maximum number of retries after a transient failure.
        idle_seconds: The timeout for the next event. Keep-alives do not reset it.
        client: An httpx client to use instead of the built-in transport. The caller closes it.

    Raises:
        ConfigError: An argument is invalid.
    """

    _BASE_URL: ClassVar[str]
    _PATH: ClassVar[str]
    _KEY_HEADER: ClassVar[tuple[str, str]]
    _DECODER_CLASS: ClassVar[type[Decoder]]
    _FALLBACKS: ClassVar[tuple[RequestFallback, ...]]
    # The sampling fields that a caller may set, each with its name in this API.
    _SAMPLING_FIELD_NAMES: ClassVar[Mapping[str, str]]

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        extra: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        max_retries: int = 2,
        idle_seconds: float = 300,
        client: httpx.AsyncClient | None = None,
    ) -> None:
        super().__init__(name)
        extra = self._normalize_extra(extra or {})
        _validate_options(name, extra, max_retries, idle_seconds)
        default_fields, default_headers = self._get_request_defaults(extra)
        fields = {"model": name, "stream": True, **default_fields, **extra}
        self._base_fields = {field: value for field, value in fields.items() if value is not None}
        fixed_fields = {
            "max_tokens" if field == "max_completion_tokens" else field for field in extra
        }
        self.sampling_fields = frozenset(
            field
            for field, api_field in self._SAMPLING_FIELD_NAMES.items()
            if api_field not in fixed_fields
        )
        self.endpoint = Endpoint(
            name,
            base_url or self._BASE_URL,
            self._PATH,
            api_key,
            self._KEY_HEADER,
            {**default_headers, **(headers or {})},
        )
        self.max_retries = max_retries
        self._idle_seconds = idle_seconds
        self._client = client
        self._persistent_fallbacks: tuple[RequestFallback, ...] = ()

    def _normalize_extra(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        """Return the caller's `extra` fields in the form that the API takes."""
        return dict(extra)

    @abstractmethod
    def _get_request_defaults(self, extra: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the default request fields and headers, given the caller's `extra` fields."""

    @abstractmethod
    def _encode_prompt(self, prompt: Prompt) -> dict[str, Any]:
        """Return the request fields that encode `prompt`, including `tools`."""

    def _encode_sampling(self, prompt: Prompt) -> dict[str, Any]:
        requested_fields = self.sampling_fields.intersection(prompt.sampling)
        return {
            self._SAMPLING_FIELD_NAMES[field]: prompt.sampling[field] for field in requested_fields
        }

    def _get_state_labels(self, prompt: Prompt) -> dict[str, str]:
        """Return the labels that identify the requests for which a provider state is valid."""
        return {"model": self.name}

    async def generate(self, turn: Turn, prompt: Prompt, output: Output) -> Reply:
        """Request a reply to `prompt`, stream it to `output`, and return it.

        Raises `UpstreamError`. If `turn.user` is set, the details are logged and not raised.
        """
        try:
            return await self._generate_with_retries(turn, prompt, output)
        except UpstreamError as error:
            if turn.user is None:
                raise
            # The message can contain the operator's URL and organisation, so users do not get it.
            logger.warning(
                "%r failed: session=%r turn=%r: %s", self, turn.session_id, turn.id, error.message
            )
            raise redact_error(error) from None

    async def _generate_with_retries(self, turn: Turn, prompt: Prompt, output: Output) -> Reply:
        connections = await turn.resources.get(open_connection_manager)
        retry_count, fallbacks = 0, self._persistent_fallbacks
        while True:
            try:
                reply = await self._generate_once(turn, connections, prompt, output, fallbacks)
                break
            except (Refused, RequestRejected) as error:
                if output.began or not (fallback := self._find_fallback(error, prompt, fallbacks)):
                    raise
                fallbacks += (fallback,)
            except RetryableError as error:
                seconds = get_backoff_seconds(error, retry_count)
                if output.began or retry_count >= self.max_retries or seconds is None:
                    raise
                logger.warning("retrying %r in %.1f s: %s", self, seconds, error.message)
                retry_count += 1
                await trio.sleep(seconds)
        output.began = True
        if fallbacks:
            self._persistent_fallbacks = tuple(f for f in fallbacks if f.is_persistent)
        if reply.provider_state is None:
            return reply
        return attrs.evolve(
            reply, provider_state=reply.provider_state | self._get_state_labels(prompt)
        )

    def _find_fallback(
        self, error: UpstreamError, prompt: Prompt, applied: tuple[RequestFallback, ...]
    ) -> RequestFallback | None:
        """Return the first fallback, not yet `applied`, that matches `error` and has an effect."""
        if isinstance(error, ContextOverflow):
            return None
        for fallback in self._FALLBACKS:
            if fallback not in applied and re.search(fallback.error_pattern, error.message, re.I):
                changed_fields = self._build_fields(prompt, (*applied, fallback))
                if changed_fields != self._build_fields(prompt, applied):
                    return fallback
        return None

    def _build_fields(
        self, prompt: Prompt, fallbacks: tuple[RequestFallback, ...]
    ) -> dict[str, Any]:
        fields = self._base_fields | self._encode_sampling(prompt) | self._encode_prompt(prompt)
        if tools := [*self._base_fields.get("tools", ()), *fields.pop("tools")]:
            fields["tools"] = tools
        for fallback in fallbacks:
            fallback.apply(fields, prompt, self.name)
        return fields

    async def _generate_once(
        self,
        turn: Turn,
        connections: ConnectionManager,
        prompt: Prompt,
        output: Output,
        fallbacks: tuple[RequestFallback, ...],
    ) -> Reply:
        classifier = self.endpoint.classifier
        decoder = self._DECODER_CLASS(output.usage, turn.limits, classifier)
        throttle = await turn.resources.get(open_read_throttle)
        with (
            IdleTimeout(connections.timers, self._idle_seconds) as idle_timeout,
            idle_timeout.scope,
        ):
            stream = ResponseStream(
                await self._send_request(connections, prompt, fallbacks), classifier
            )
            try:
                await stream.raise_for_status()
                await stream.relay_deltas(decoder, output, idle_timeout, throttle)
            finally:
                await stream.aclose()
        if idle_timeout.scope.cancelled_caught and not decoder.finish_reason:
            raise RetryableError(f"the model sent no event for {self._idle_seconds:g} seconds")
        return decoder.get_reply()

    async def _send_request(
        self, connections: ConnectionManager, prompt: Prompt, fallbacks: tuple[RequestFallback, ...]
    ) -> httpx.Response:
        body, endpoint = encode_json(self._build_fields(prompt, fallbacks)), self.endpoint
        try:
            if client := self._client:
                request = client.build_request(
                    "POST", endpoint.url, headers=endpoint.headers, content=body, timeout=_TIMEOUT
                )
                # A redirect would carry a key in x-api-key to another host.
                return await client.send(
                    make_body_cancel_safe(request), stream=True, follow_redirects=False
                )
            request = httpx.Request(
                "POST", endpoint.url, headers=endpoint.headers, content=body, extensions=_EXTENSIONS
            )
            transport = await connections.get_transport(endpoint.proxy)
            return await transport.handle_async_request(make_body_cancel_safe(request))
        except httpx.RequestError as error:
            cause = endpoint.classifier.describe_exception(error)
            raise endpoint.classifier.build_url_error(cause, RetryableError) from None


def _validate_options(
    name: str, extra: dict[str, Any], max_retries: int, idle_seconds: float
) -> None:
    if not name.strip():
        raise ConfigError("the model's name is empty")
    if reserved_fields := extra.keys() & {"model", "messages", "stream"}:
        raise ConfigError(f"the request field {reserved_fields.pop()!r} is set by trioflux")
    if extra.get("n") not in (None, 1):
        raise ConfigError("the request field 'n' must be 1: a turn has one reply")
    if not isinstance(extra.get("tools") or [], list):
        raise ConfigError("the request field 'tools' must be a list")
    if max_retries < 0 or not idle_seconds > 0:
        raise ConfigError("max_retries must be 0 or more, and idle_seconds above 0")
    try:
        encode_json(extra)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the extra request fields are not JSON: {error}") from error
