"""Real consoles on loopback, and a visitor with no JavaScript who fills in their forms."""

import threading
from contextlib import contextmanager
from html.parser import HTMLParser
from urllib.parse import urljoin, urlsplit

import requests
from transport.processes import PATIENCE

from fedstudy.console.listener import Listener


@contextmanager
def serving(side, **options):
    listener = Listener(side, **options)
    (thread := threading.Thread(target=listener.serve)).start()
    try:
        yield listener.link
    finally:
        listener.stop()
        thread.join()


class Page(HTMLParser):
    """Holds a page's words, its links, and what each form would send if it were left alone."""

    def __init__(self, answer):
        super().__init__()
        self.answer, self.status, self.url = answer, answer.status_code, answer.url
        self.tags, self.links, self.buttons, self._words, self._form, self._open = [], {}, {}, [], None, None
        self.feed(answer.text)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        own = dict(attributes)
        self.tags.append(tag)
        if tag == "form":
            self._form = {"action": own.get("action", ""), "method": own["method"], "fields": []}
        elif (
            tag == "input" and own["type"] != "file" and (own["type"] not in ("checkbox", "radio") or "checked" in own)
        ):
            self._form["fields"].append([own["name"], own["value"]])
        elif tag == "select":
            self._form["fields"].append([own["name"], None])
        elif tag == "option" and ("selected" in own or self._form["fields"][-1][1] is None):
            self._form["fields"][-1][1] = own["value"]
        elif tag in ("a", "button", "textarea"):
            self._open = own, len(self._words)

    def handle_data(self, data):
        self._words.append(data)

    def handle_endtag(self, tag):
        if tag in ("a", "button", "textarea"):
            own, words = self._open[0], "".join(self._words[self._open[1] :])
            if tag == "a":
                self.links.setdefault(words, own["href"])
            elif tag == "button":
                self.buttons.setdefault(words, (self._form, own))
            else:
                self._form["fields"].append([own["name"], words.removeprefix("\n")])

    def value(self, name):
        return next(value for form, _ in self.buttons.values() for key, value in form["fields"] if key == name)


class Visitor:
    def __init__(self, link, verify=True):
        self.session, self.origin = requests.Session(), "{}://{}".format(*urlsplit(link))
        self.session.trust_env, self.session.verify, self.link = False, verify, link
        self.entry = self.session.get(link, timeout=PATIENCE)
        self.home = self.origin + Page(self.entry).links["Open the console"]

    def get(self, path=""):
        return Page(self.session.get(urljoin(self.home, path), timeout=PATIENCE))

    def follow(self, page, words):
        return self.get(page.links[words])

    def post(self, path, fields=(), files=None):
        address, headers = urljoin(self.home, path), {"Origin": self.origin}
        return Page(self.session.post(address, fields, files=files, headers=headers, timeout=PATIENCE))

    def press(self, page, words, changes=None, files=None):
        """Sends the button's form. A change replaces every field of its name."""
        (form, button), changes = page.buttons[words], changes or {}
        assert form["method"] == "post"
        fields = [(name, value) for name, value in form["fields"] if name not in changes]
        fields += [*changes.items(), *([(button["name"], button["value"])] if "name" in button else [])]
        return self.post(urljoin(page.url, button.get("formaction", form["action"])), fields, files)
