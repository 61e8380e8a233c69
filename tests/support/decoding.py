"""Runs a provider's decoder with no server."""

from trioflux import Limits, UpstreamError, Usage
from trioflux.models.error_classification import ErrorClassifier


def decode_pieces(chunks, decoder_class):
    """Return the deltas in `chunks`, the reply or error message, and the usage."""
    usage = Usage()
    decoder = decoder_class(
        usage, Limits(), ErrorClassifier("m", "http://model.invalid/v1", "", ())
    )
    output = [delta for data in chunks if not decoder.is_finished for delta in decoder.feed(data)]
    output += [] if decoder.is_finished else decoder.close()
    try:
        reply = decoder.get_reply()
    except UpstreamError as error:
        return output, error.message, usage
    return output, reply, usage
