"""A page object for the chat page, with locators by ARIA role and name."""

import re

from playwright.sync_api import expect


class ChatPage:
    def __init__(self, context, url):
        self.page = page = context.new_page()
        self.message_input = page.get_by_role("textbox", name="Message", exact=True)
        self.user_messages = page.locator(".turns > .turn .question p")
        self.answers = page.locator(".turns > .turn > .answer > .markdown")
        self.connection_status = page.get_by_role("status")
        self.approval_card = page.get_by_role("group", name="Approval needed")
        self.session_items = page.get_by_role("navigation").get_by_role("listitem")
        page.goto(url)

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.expect_ready()
        self.message_input.fill(text)
        self.get_button("Send").click()

    def expect_ready(self):
        expect(self.get_button("Stop")).to_be_hidden()
        expect(self.get_button("Send")).to_be_visible()

    def expect_answers(self, *texts):
        expect(self.answers).to_have_text(list(texts))

    @property
    def session_id(self):
        expect(self.page).to_have_url(re.compile("#."))
        return self.page.url.partition("#")[2]
