"""What an operator does with the dashboard. The flows run in this order, and each leaves the pipeline healthy."""

import re
import signal

from operator_at_page import Operator
from playwright.sync_api import expect
from rig import READ_TOKEN, TOKEN, Rig, echo, wait_until

MARKUP = '<img src=x onerror="document.title=1"> a/b'


def signs_in_and_out(user: Operator, _: Rig) -> None:
    user.open("overview")
    user.sign_in("wrong")
    expect(user.main.get_by_role("alert")).to_have_text("That token was not accepted.")
    user.look("sign-in")
    user.sign_in(READ_TOKEN)
    expect(user.button("Pause")).to_be_disabled()
    user.page.get_by_role("link", name="Change token").click()
    user.page.get_by_role("link", name="Cancel").click()
    expect(user.page.locator("header")).to_contain_text("read-only")
    user.button("Sign out").click()
    user.sign_in(TOKEN)
    expect(user.button("Pause")).to_be_enabled()


def sees_both_instances_through_the_proxy(user: Operator, rig: Rig) -> None:
    wait_until(
        "each has a partition",
        lambda: [len(it["partitions"]) for it in rig.ask("GET", "/status")["instances"]] == [1, 1],
    )
    teas = {f"tea-{number}": "tea" for number in range(20)}
    rig.send(teas)
    expect(user.tile("Requests today")).to_have_text("20")
    rig.send(teas)
    rig.send(teas)
    expect(user.tile("Avoided today")).to_have_text("40")
    expect(user.tile("Lag")).to_have_text("0")
    expect(user.card("Records")).to_contain_text("2 instances")
    expect(user.card("Needs attention")).to_have_count(0)
    user.look("overview")
    user.page.get_by_role("link", name="Spend").click()
    expect(user.card("By day").locator("tbody tr").first).to_contain_text("40 unchanged")
    user.look("spend")
    user.page.go_back()
    expect(user.tile("Lag")).to_be_visible()


def sees_one_instance_cut_off_from_its_api(user: Operator, rig: Rig) -> None:
    rig.answer = lambda instance, item: (
        (503, "see https://status.example/" + "x" * 150) if instance == "b" else (200, item)
    )
    rig.send({f"tea-{number}": "green tea" for number in range(20)})
    outage = user.card("Needs attention").locator(".blocker")
    expect(outage).to_have_text(
        [re.compile(rf"call price.*503.*Since \d\d:\d\d UTC.*:{rig.instances[1].process.pid}", re.S)]
    )
    expect(user.card("Calls").locator(".pill")).to_have_text("down")
    expect(user.tile("Staleness")).not_to_have_text("0 s")
    user.look("overview-outage")
    user.card("Pending").get_by_role("link").first.click()
    expect(user.main.locator("tbody tr").first).to_contain_text("tea-")
    user.look("keys")
    user.open("instances")
    expect(user.main.locator("td .pill")).to_have_count(2)
    assert sorted(user.main.locator("td .pill").all_inner_texts()) == ["down", "up"]
    user.look("instances-outage")
    rig.answer = echo
    user.open("overview")
    expect(user.tile("Pending keys")).to_have_text("0")
    expect(user.card("Needs attention")).to_have_count(0)


def edits_rules_backfills_and_rolls_back(user: Operator, rig: Rig) -> None:
    user.open("rules")
    editor, rules = user.page.get_by_role("textbox", name="Rules"), rig.ask("GET", "/rules")["toml"]
    expect(editor).to_contain_text("/v1")

    def write(text: str) -> None:
        editor.press("ControlOrMeta+a")
        user.page.keyboard.insert_text(text)

    write(rules.replace("record.item", "record.item +"))
    expect(user.page.locator("#verdict")).to_contain_text("Line ")
    expect(user.page.locator(".cm-lintRange-error")).to_contain_text(["record.item +"])
    expect(user.button("Apply…")).to_be_disabled()
    user.look("rules-mistake")
    write(rules.replace("/v1", "/v2"))
    expect(user.page.locator("#verdict")).to_contain_text("Valid")
    user.page.reload()
    user.button("Preview the bill").click()
    expect(user.card("The bill")).to_contain_text("every key would call: price")
    user.look("rules")
    user.button("Apply…").click()
    user.confirm('+path = "/v2"', "Apply")
    user.is_told("Version 2 is in force. Still on the old rules: 20 keys")

    user.button("Estimate and start…").click()
    user.confirm("On old rules: 20", "Start")
    expect(user.card("Backfill")).to_contain_text("done 20 of 20 keys")
    assert sum(path.endswith("/v2") for path in rig.calls) == 20

    # Another operator rolls back while the question is open.
    user.button("Roll back…").click()
    expect(user.dialog).to_contain_text('+path = "/v1"')
    user.look("rules-rollback")
    rig.ask("POST", "/rules/rollback")
    user.confirm("from version 2 to version 1", "Roll back")
    user.is_told("Roll back failed: version 3 of the rules is in force")
    user.page.get_by_role("link", name="Version 3").click()
    expect(user.card("History")).to_contain_text('-path = "/v2"')


def mends_dead_letters_by_cause(user: Operator, rig: Rig) -> None:
    rig.answer = lambda _, item: (422, f"no {item}") if "bad" in item else (200, item)
    for batch in range(2):
        items = ["bad email", "bad phone", "fine"] * 7 + ["bad email"]
        rig.send({f"row-{batch}-{number}": item for number, item in enumerate(items)})
        wait_until("they are dead", lambda wanted=15 * (batch + 1): rig.ask("GET", "/dead-letters")["total"] == wanted)
    user.open("letters")
    causes, letters = user.card("Causes"), user.card("Letters")
    expect(causes.locator("tbody a")).to_have_text(["16", "14"])
    user.look("letters")
    letters.get_by_role("link", name="Next").click()
    expect(letters).to_contain_text("Page 2 of 2")
    letters.get_by_role("link", name="Previous").click()
    letters.get_by_label("Part of the cause").fill("phone")
    user.button("Search").click()
    expect(letters).to_contain_text("14 letters")

    letters.get_by_role("checkbox", name="Select").first.check()
    calls = len(rig.calls)
    user.button("Redrive selected…").dblclick()
    user.confirm("Redrive 1 dead letter?", "Redrive")
    user.is_told("1 died again.*bad phone")
    assert len(rig.calls) == calls + 1

    rig.answer = echo
    user.button("Redrive…", causes.get_by_role("row").filter(has_text="email")).click()
    user.confirm("Redrive 16 dead letters?", "Redrive")
    user.is_told("Redrive of 16 letters")
    expect(causes.locator("tbody a")).to_have_text(["14"])
    user.button("Discard all…").click()
    user.confirm("Discard 14 dead letters?", "Discard")
    expect(causes).to_contain_text("There are no dead letters.")


def sees_text_and_digits_as_they_are(user: Operator, rig: Rig) -> None:
    record = '{"item":"a\u202eb","price":0.12345678901234567890123,"id":9007199254740993}'
    rig.send_raw([(MARKUP, record.encode()), ("broken", b"a\xff\x00b")])
    rig.send({".": "one dot", "..": "two dots"})
    user.open("keys")
    for key, text in ((".", "one dot"), ("..", "two dots"), (MARKUP, r'"a\u202eb","price":0.12345678901234567890123')):
        user.page.get_by_label("Key", exact=True).fill(key)
        user.button("Explain").click()
        expect(user.card("Latest record")).to_contain_text(text)
    expect(user.card("Latest record")).to_contain_text('"id":9007199254740993')
    expect(user.card("In Redis now")).to_contain_text(f"price:{MARKUP}")
    expect(user.main.locator("img")).to_have_count(0)
    user.look("key")
    user.open("letters")
    expect(user.card("Letters")).to_contain_text(r"a\xff\u0000b")

    # It has nothing but a dead letter.
    user.open("key?key=broken")
    expect(user.main).to_contain_text("1 dead letter")
    user.page.get_by_label("Key", exact=True).fill("another")
    user.button("Erase…").click()
    user.confirm("Erase “broken”?", "Erase")
    expect(user.main).to_contain_text("There is no such key.")


def repairs_a_key_and_is_told_the_truth(user: Operator, rig: Rig) -> None:
    user.open("key?key=tea-1")
    rig.answer = lambda *_: (404, "no such tea")
    user.button("Refresh…").click()
    user.confirm("Refresh “tea-1”?", "Refresh")
    user.is_told("Refresh failed.*no such tea")
    expect(user.card("The last refresh failed")).to_be_visible()
    expect(user.card("In Redis now")).to_contain_text("green tea")

    rig.answer = lambda *_: (500, "out of leaves")
    rig.send({"tea-1": "black tea"})
    expect(user.card("Pending")).to_contain_text("out of leaves")
    user.look("key-pending")
    user.button("Abandon…").click()
    rig.send({"tea-1": "white tea"})
    expect(user.card("Pending")).to_contain_text("white tea")
    user.confirm("black tea", "Abandon")
    user.is_told("Abandon failed: nothing was abandoned")
    user.open("overview")
    expect(user.card("Needs attention")).to_contain_text("out of leaves")
    user.page.go_back()
    user.button("Abandon…").click()
    user.confirm("white tea", "Abandon")
    user.page.get_by_role("link", name="1 dead letter").click()
    expect(user.card("Letters")).to_contain_text(re.compile("abandoned by an operator.*out of leaves"))
    rig.answer = echo
    rig.send({"tea-1": "tea"})


def steers_the_gate_and_replays_what_it_skipped(user: Operator, rig: Rig) -> None:
    user.open("overview")
    rig.failing = {"PUT"}
    user.button("Pause").click()
    expect(user.notice.get_by_role("alert")).to_contain_text("Pause failed: A proxy or another server answered")
    rig.failing = set()
    user.button("Disable…").click()
    user.confirm("Disable shop?", "Disable")
    # An instance may hear of the gate a moment after the other.
    wait_until("one is skipped", lambda: rig.send({"mint": "mint"}) or rig.ask("GET", "/status")["totals"]["skipped"])
    user.button("Enable").click()
    user.open("replay")
    expect(user.button("Replay the skipped records…")).to_be_enabled()
    user.look("replay")
    user.button("Replay the skipped records…").click()
    user.confirm("from the first skipped record", "Replay the skipped records")
    expect(user.card("Skipped records")).to_have_count(0)
    wait_until("it is written", lambda: rig.redis_cli("GET", "price:mint"))


def sees_a_broker_outage_come_and_go(user: Operator, rig: Rig) -> None:
    user.open("overview")
    expect(user.tile("Lag")).to_have_text("0")
    rig.kafka.send_signal(signal.SIGSTOP)
    expect(user.tile("Lag")).to_have_text("unknown")
    expect(user.tile("Staleness")).to_have_text("unknown")
    expect(user.card("Needs attention")).to_be_visible()
    user.look("overview-no-broker")
    rig.kafka.send_signal(signal.SIGCONT)
    rig.send({"after": "the outage"})
    wait_until("it is written", lambda: rig.redis_cli("GET", "price:after"))
    expect(user.tile("Lag")).to_have_text("0")


def rebuilds_a_redis_that_came_back_empty(user: Operator, rig: Rig) -> None:
    rig.redis.kill()
    expect(user.tile("Dead letters")).to_have_text("unknown")
    expect(user.page.locator("#gate")).to_have_text("unknown")
    user.look("overview-no-redis")
    rig.start_redis()
    expect(user.card("Redis was emptied")).to_be_visible()
    expect(user.main).not_to_contain_text("/replay")
    user.look("overview-emptied")
    user.button("Rebuild from the start…").click()
    user.confirm("paid for again", "Rebuild from the start")
    wait_until("it is rebuilt", lambda: rig.redis_cli("GET", "price:after"))


def is_told_of_a_hung_server_and_of_another_pipeline(user: Operator, rig: Rig) -> None:
    rig.ask("PUT", "/rules", rig.ask("GET", "/rules")["toml"].replace("/v1", "/v9"))
    user.open("rules")
    expect(user.page.get_by_role("textbox", name="Rules")).to_contain_text("/v9")
    for instance in rig.instances:
        instance.process.send_signal(signal.SIGSTOP)
    expect(user.card("No status")).to_contain_text("may no longer be true", timeout=10_000)
    user.look("rules-no-status")
    rig.start_pipeline("depot", 1, "c")
    expect(user.page.locator("h1")).to_contain_text("depot")
    expect(user.page.get_by_role("textbox", name="Rules")).to_contain_text("/v1")


FLOWS = [
    signs_in_and_out,
    sees_both_instances_through_the_proxy,
    sees_one_instance_cut_off_from_its_api,
    edits_rules_backfills_and_rolls_back,
    mends_dead_letters_by_cause,
    sees_text_and_digits_as_they_are,
    repairs_a_key_and_is_told_the_truth,
    steers_the_gate_and_replays_what_it_skipped,
    sees_a_broker_outage_come_and_go,
    rebuilds_a_redis_that_came_back_empty,
    is_told_of_a_hung_server_and_of_another_pipeline,
]
