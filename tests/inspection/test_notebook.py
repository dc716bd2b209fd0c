"""The HTML that notebooks show."""

from html.parser import HTMLParser

import pytest

import nnc
from nnc import cmd


class Page(HTMLParser):
    def __init__(self, subject):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(subject._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (0, 2, 2), (2, 3), (2, 1, 2, 3)])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_small_tensor_shows_every_element(shape, dtype):
    x = nnc.full(shape, 77, dtype)
    page = Page(x)
    assert page.texts.count("77") == x.size
    assert dtype in page.texts[1]


def test_a_large_tensor_shows_its_corners():
    x = (nnc.arange(1000) + 0.5)[:, None].expand(10**6, 10**5, 1000, 1000).mT
    texts = Page(x).texts
    assert len(texts) < 800
    assert {"0.5", "999.5", "[999999, 99999, :, :]"} <= {*texts}


def test_a_graph_shows_names_as_text():
    g, name = nnc.Graph(), "<script>alert('&amp;')</script>"
    x = g.input(name, ("n", 3))
    assert name in Page(g).texts
    for _ in range(200):
        x = cmd.relu()(x[:, ::-1] * 0.25)
    g.output("<i>y", x @ g.parameter("<u>w", nnc.ones((3, 2))))
    g.update(g.add_state("total", (3,)), x.sum(0))
    page = Page(g)
    assert {name, "<i>y", "<u>w", "gemm()", "update", "float32[n, 2]", "⋮"} <= {*page.texts}
    assert len(page.texts) < 300
    assert page.tags == {"div", "b", "table", "tr", "td", "span"}
    assert Page(nnc.describe(g)).tags == {"div", "pre"}
