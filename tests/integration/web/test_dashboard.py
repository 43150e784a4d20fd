import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

HTML_INJECTION = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser, server):
    page, errors = browser.new_page(base_url=server.url), []
    page.goto("/")
    page.get_by_label("Token").fill(server.local_token)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_text("Cores busy")).to_be_visible()
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url.startswith(server.url) or errors.append(request.url))
    yield page
    page.close()
    assert errors == []


def test_pages_refresh_escape_html_and_apply_actions(page, server, marks):
    running = server.cluster.submit(
        f"echo '{HTML_INJECTION}'; {marks.build_wait_command()}", name=HTML_INJECTION, licenses={"solver": 1}
    )
    waiting = server.cluster.submit("true", name="second", licenses={"solver": 1})
    expect(page.get_by_role("row", name=f"{waiting.id} second")).to_contain_text("Hold ends in")
    page.get_by_role("link", name=HTML_INJECTION).click()
    expect(page.locator("pre")).to_have_text(HTML_INJECTION)
    expect(page.locator(".timeline")).to_contain_text("licenses (activation): start")
    assert page.locator("img").count() == 0

    for button, expected_text in [("Hold", "Held by"), ("Release", "Released by"), ("Cancel", "Canceled by")]:
        page.get_by_role("button", name=button).click()
        expect(page.locator(".timeline")).to_contain_text(expected_text)
    marks.open_gate()
    page.get_by_role("button", name="Rerun").click()
    expect(page.locator("h1")).to_contain_text("Finished")
    assert running.show().run == 2


@pytest.mark.parametrize("width", [360, 1280])
def test_no_page_overflows_the_viewport(page, server, width):
    job = server.cluster.submit("printf %0300d 0", name="n" * 120, sweep=range(300))
    job.wait(30)
    page.set_viewport_size({"width": width, "height": 700})
    for path, expected_text in [
        ("/", "Waiting"),
        ("/jobs", "Finished"),
        (f"/jobs/{job.id}", "Timeline"),
        ("/nodes", "node1"),
        ("/filters", "licenses"),
    ]:
        page.goto(path)
        expect(page.locator("main")).to_contain_text(expected_text)
        assert page.locator("html").evaluate("html => html.scrollWidth") <= width, path


def test_forms_reject_cross_site_requests_and_output_is_hidden_from_other_users(server):
    job = server.cluster.submit("echo private")
    job.wait(30)
    with httpx.Client(base_url=server.url, trust_env=False) as browser:
        assert "HttpOnly" in browser.post("/login", data={"token": server.local_token}).headers["set-cookie"]
        owner_html = browser.get(f"/jobs/{job.id}").text
        secret = owner_html.partition('name="secret" value="')[2].partition('"')[0]
        for form, headers in [
            ({}, {}),
            ({"secret": "0" * 64}, {}),
            ({"secret": secret}, {"Sec-Fetch-Site": "cross-site"}),
        ]:
            assert browser.post(f"/jobs/{job.id}", data=form | {"action": "rerun"}, headers=headers).status_code == 403
        browser.post("/login", data={"token": server.create_token("bob")})
        assert "private" in owner_html and "private" not in browser.get(f"/jobs/{job.id}").text
