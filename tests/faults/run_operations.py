"""The operations of `test_random_operations.py` on runs that `start` began."""

from support import PATIENCE

from graphfold.actors import agent


@agent
def talk(run, heard):
    run.step("reply", lambda: run.spend(usd=0.25))
    message = run.receive(heard["topic"])
    return heard if message is None else run.again(heard | {message: len(heard)})


def converse(history):
    topic = history.chance.choice([None, history.new_name()])
    labels = {"tenant": history.chance.choice("ab")}
    texts = {history.text() for _ in range(history.count(20))}
    with history.host([talk]) as system:
        system.set_budget(labels, per="month", usd=history.count(100) + 10_000)
        handle = system.start(talk, {"topic": topic}, labels=labels)
        for text in [*texts, None]:
            system.post(topic, text) if topic else handle.post(text)
        assert handle.result(PATIENCE).keys() == {"topic", *texts}
        handle.graph.label(ended="yes")
        assert handle.id in [each.id for each in system.find({"ended": "yes"}).items]
        system.post(unheard := history.new_name(), history.text())
        assert system.forget_topic(unheard) == 1


OPERATIONS = {converse: (2, "start post label forget_topic")}
