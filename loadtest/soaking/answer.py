"""What an answer says, whether it came whole or as a stream, in each API that the soak uses."""

from dataclasses import dataclass, field
from typing import Any

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"

Event = dict[str, Any]


@dataclass
class Answer:
    text: str = ""
    # Every id under which a part of it came.
    ids: set[str] = field(default_factory=set)
    # Each of these lists has one member in an answer that is right.
    reasons: list[str] = field(default_factory=list)
    # Prompt, output and total tokens.
    usages: list[tuple[int, int, int]] = field(default_factory=list)
    # Ways in which a stream contradicts itself.
    flaws: list[str] = field(default_factory=list)

    def difference(self, unbroken: "Answer") -> str | None:
        """The first way in which this is not the unbroken answer."""
        if self.text != unbroken.text:
            if len(self.text) == len(unbroken.text):
                return "other text"
            return "repeated text" if len(self.text) > len(unbroken.text) else "missing text"
        if len(self.ids) != 1:
            return "more than one id"
        if self.reasons != unbroken.reasons:
            return "finish reason"
        if self.usages != unbroken.usages:
            return "usage"
        return self.flaws[0] if self.flaws else None


def read(path: str, events: list[Event]) -> Answer:
    """A body that was not streamed is a list of one."""
    return _read_response(events) if path == RESPONSES else _read_completion(events)


def error_code(event: Event) -> str | None:
    if event.get("type") == "error":
        return str(event.get("error", event)["code"])
    error = event.get("response", event).get("error")
    return str(error["code"]) if error else None


def _read_completion(events: list[Event]) -> Answer:
    answer = Answer()
    roles = 0
    for event in events:
        answer.ids.add(event["id"])
        for choice in event["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            roles += "role" in message
            answer.text += message.get("content") or choice.get("text") or ""
            if choice["finish_reason"]:
                answer.reasons.append(choice["finish_reason"])
        if usage := event.get("usage"):
            answer.usages.append((usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]))
    if roles > 1:
        answer.flaws.append("more than one role")
    return answer


def _read_response(events: list[Event]) -> Answer:
    final = events[-1].get("response", events[-1])
    usage = final["usage"]
    answer = Answer(
        text="".join(part["text"] for item in final["output"] for part in item["content"]),
        ids={final["id"]} | {event["response"]["id"] for event in events if "response" in event},
        reasons=[final["status"]],
        usages=[(usage["input_tokens"], usage["output_tokens"], usage["total_tokens"])],
    )
    if len(events) == 1:
        return answer

    texts = {answer.text}
    texts |= {event["text"] for event in events if event["type"] == "response.output_text.done"}
    texts |= {event["part"]["text"] for event in events if event["type"] == "response.content_part.done"}
    texts |= {
        event["item"]["content"][0]["text"]
        for event in events
        if event["type"] == "response.output_item.done"
    }
    answer.text = "".join(event["delta"] for event in events if "delta" in event)
    if texts != {answer.text}:
        answer.flaws.append("closing events that disagree with the deltas")
    items = {item["id"] for item in final["output"]}
    items |= {event["item"]["id"] for event in events if "item" in event}
    items |= {event["item_id"] for event in events if "item_id" in event}
    if len(items) != 1:
        answer.flaws.append("more than one item id")
    others = [event["type"] for event in events if "delta" not in event]
    if len(others) != len(set(others)):
        answer.flaws.append("a repeated event")
    if [event["sequence_number"] for event in events] != list(range(len(events))):
        answer.flaws.append("sequence numbers")
    return answer
