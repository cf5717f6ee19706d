"""Why the Hugging Face Hub said no, where that is the same for models, datasets and uploads."""

from typing import Any

SIGN_IN = "sign in with `hf auth login`, or set HF_TOKEN"
TOKEN_KEYWORDS = ("token", "hf_token", "use_auth_token")


def refusal(error: BaseException, repo: str) -> str | None:
    """The cause and the remedy; None if the Hub did not refuse, or does not know the name."""
    from huggingface_hub import errors

    cause: Any = error
    while cause is not None and not isinstance(cause, errors.HfHubHTTPError):
        cause = cause.__cause__  # Downloads wrap the Hub's answer in an error about the cache.
    if cause is None:
        return None
    status = cause.response.status_code
    # The library reports a bad token as a missing or a gated repository.
    if status == 401 and "authorization" in cause.response.request.headers:
        return (
            f"The Hub does not accept your token for {repo}: it has expired or is not valid. Make a new one at "
            "https://huggingface.co/settings/tokens, and run `hf auth login --force`. If HF_TOKEN is set, change that."
        )
    if isinstance(cause, errors.GatedRepoError):
        then = f"then {SIGN_IN}" if status == 401 else "wait until they are granted, and let your token read gated ones"
        return f"{repo} is gated. Ask for access rights on its Hub page, {then}."
    if isinstance(cause, errors.DisabledRepoError):
        return f"{repo} has been disabled on the Hub. Use a copy that you have, or choose another."
    if status == 403:
        return f"You have no right to do this with {repo}. To use a token that has, {SIGN_IN}."
    if status == 429:
        return f"The Hub has had too many requests from you. Wait a few minutes. For a higher limit, {SIGN_IN}."
    return None
