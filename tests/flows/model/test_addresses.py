"""An address is read only if every parser reads it alike. Nothing here opens a connection."""

from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from crewledger.flows.model.addresses import Address, listed_host, require_allowed
from crewledger.flows.model.errors import Forbidden, InvalidRequest

HOSTS = [listed_host(entry) for entry in ("Hooks.example", "one.example:8443", "tls.example:443", "[0:0::1]")]


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.example",
        "HTTP://HOOKS.EXAMPLE:80/a@b?c=%2F",
        "https://one.example:8443?x",
        "https://tls.example/",
        "http://[::1]:9/",
    ],
)
def test_a_listed_host_is_accepted(url):
    require_allowed(url, HOSTS, "callback_url")


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.example.other.example/secret",
        "https://sub.hooks.example/secret",
        "https://other.example/hooks.example/secret",
        "https://other.example?@hooks.example/secret",
        "https://one.example/secret",
        "http://hooks.example:9200/secret",
        "http://tls.example/secret",
    ],
)
def test_any_other_host_or_port_is_refused_without_its_path(url):
    with pytest.raises(Forbidden, match="WEBHOOK_ALLOWED_HOSTS") as refusal:
        require_allowed(url, HOSTS, "callback_url")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.example@other.example/",
        "https://user:password@hooks.example/",
        "https://hooks.example\\@other.example/",
        "https://hooks.example/\\other.example",
        "https://hooks.example#@other.example/",
        "https://hooks%2eexample/",
        "https://hoo\N{KELVIN SIGN}s.example/",
        "https://hooks.example:0/",
        "https://hooks.example:65536/",
        "https://hooks.example/\n",
        "https://[:::]/",
        "ftp://hooks.example/",
        "//hooks.example/",
        "https://hooks.example/" + "a" * 2048,
    ],
    ids=lambda url: ascii(url)[:50],
)
def test_an_address_that_parsers_could_disagree_on_is_refused(url):
    with pytest.raises(InvalidRequest, match="callback_url must read"):
        require_allowed(url, None, "callback_url")


@given(st.lists(st.sampled_from([*"/\\@:?#[]%.; 0", "a.example", "80", "::1", "%40"]), max_size=6))
def test_other_parsers_find_the_host_that_was_checked(parts):
    with suppress(InvalidRequest):
        address = Address.parse(url := "http://a.example" + "".join(parts))
        sent = URL(address.url, encoded=True)
        assert (sent.raw_host, sent.port) == (address.host, address.port)
        assert (urlsplit(url).hostname, urlsplit(url).port or 80) == (address.host, address.port)
