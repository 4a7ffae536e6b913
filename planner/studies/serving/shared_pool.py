"""A pool that both prefills and decodes: how its steps are shared out when a prompt replaces each finished request."""

from planner.studies.serving.deployment import Pool


def added_prefill_s(pool: Pool, batch: int) -> float:
    """What their prompts add to the time in which an instance decodes `batch` requests, with that many always in it.

    A prompt is prefilled when it arrives, in chunks if it is long, and with others if several arrive in one step. In a
    mixed step the other sequences decode beside it, and share its reading of the weights. The attention groups take
    their prompts in the same steps.
    """
    settings, server = pool.settings, pool.server
    decoding = server.decode_batch(batch)
    sequences = decoding.sequences
    decode_steps = settings.output_len / settings.accepted_len

    prompt_tokens = sequences * settings.computed_len
    step_tokens = min(settings.prefill_chunk, max(settings.computed_len, prompt_tokens / decode_steps))
    prefill_steps = prompt_tokens / step_tokens
    prompts = server.prefill_batch(step_tokens)._replace(groups=decoding.groups)

    # A sequence does not decode while its own prompt is computed, nor for more steps than its output takes.
    decoding_share = min(1 - prompts.sequences / sequences, decode_steps / prefill_steps)
    if settings.mixed_steps is False or decoding_share <= 0:
        return prefill_steps * server.step(prompts).seconds
    mixed_s = server.step(prompts, beside=decoding.share(decoding_share)).seconds
    return prefill_steps * max(0.0, mixed_s - decoding_share * server.step(decoding).seconds)
