"""Listed prices, from the data that the `genai-prices` package ships. Nothing is fetched."""

from datetime import UTC, datetime

from bbt.service.budget import Price

# Small enough to stay in a price's first tier.
_TOKENS = 1000
_KINDS = {
    "input": ("input_tokens",),
    "output": ("output_tokens",),
    "cached": ("input_tokens", "cache_read_tokens"),
    "written": ("input_tokens", "cache_write_tokens"),
}


def listed_price(model: str, endpoint: str, *, product: str = "") -> Price | None:
    """By the service's address, since one name has other prices elsewhere.

    `product` names a price list of the same provider. A price that changes through the day is
    taken at its highest.
    """
    if not endpoint.startswith("https://"):
        return None
    from genai_prices import Usage, calc_price, data_snapshot

    today = [datetime.now(UTC).replace(hour=hour) for hour in range(0, 24, 3)]

    def dollars(provider: str, fields: tuple[str, ...]) -> float:
        usage = Usage(**dict.fromkeys(fields, _TOKENS))
        costs = (
            calc_price(usage, model, provider_id=provider, genai_request_timestamp=time).total_price
            for time in today
        )
        return float(max(costs) * 1_000_000 / _TOKENS)

    try:
        provider = data_snapshot.get_snapshot().find_provider(None, None, endpoint).id
        provider += f"-{product}" if product else ""
        return Price(**{kind: dollars(provider, fields) for kind, fields in _KINDS.items()})
    except LookupError:
        return None
