"""Writes two narrow kinds of traffic, each as a file to train on and a file of unseen prompts.

    python -m benchmarks.traffic FOLDER

The templates are model-written. No prompt is in both files of a kind.
"""

import json
import random
import re
import sys
from pathlib import Path

NUM_TRAINING = 600
NUM_UNSEEN = 40

# A {name} is replaced by one of that entry's alternatives, which may hold names in turn.
PHRASES = {
    "first": "Maria|James|Aisha|Wei|Carlos|Priya|Tom|Elena|Noah|Fatima|Lucas|Grace|Omar|Hannah|Kenji|Sofia|"
    "Daniel|Amara|Ivan|Chloe|Ravi|Laura|Ben|Yuki|Peter|Nadia|Sam|Olivia|Diego|Emma",
    "last": "Garcia|Smith|Khan|Chen|Silva|Patel|Brown|Petrov|Miller|Ali|Martin|Lee|Wilson|Sato|Rossi|Novak|"
    "Clark|Okafor|Weber|Jones|Lopez|Kim|Taylor|Singh",
    "name": "{first} {last}|{first} {last}|{first}",
    "digit": "1|2|3|4|5|6|7|8|9",
    "order": "{digit}{digit}{digit}{digit}",
    "product": "blender|laptop|desk lamp|backpack|coffee maker|phone case|monitor|keyboard|office chair|"
    "winter jacket|printer|tent|vacuum cleaner|toaster|camera|smart watch|router|bookshelf|speaker|tablet|"
    "kettle|mattress|bike helmet|hair dryer|microwave|suitcase|fan|drill",
    "day": "on Monday|on Friday|yesterday|last week|two weeks ago|this morning|last month|three days ago",
    "problem": "The {product} in order {order} arrived broken.|"
    "I was charged twice for my {product}, order {order}.|"
    "Order {order} still has not arrived. I ordered the {product} {day}.|"
    "You sent me a {product} instead of a {product} (order {order}).|"
    "My {product} stopped working {day}. The order number is {order}.|"
    "I need to change the delivery address for the {product} in order {order}.|"
    "Order {order}: parts are missing from the {product} box.|I want to cancel order {order}, the {product}.|"
    "I returned the {product} from order {order} {day} and have had no refund.|"
    "The {product} I got {day} is the wrong colour, order {order}.|"
    "Tracking says that order {order} was delivered, but there is no {product} here.|"
    "My discount code did not apply to the {product} in order {order}.|"
    "The {product} from order {order} has a deep scratch on one side.|"
    "I never got an invoice for order {order}, a {product}.",
    "wish": "|| Please refund me.| Can you send a replacement?| This is urgent!| No rush.| What should I do?|"
    " Please call me back.| I am very disappointed.| I need it by the weekend.",
    "ticket": "Hi, this is {name}. {problem}{wish}|{problem}{wish} Thanks, {name}|"
    "Hello, my name is {name}. {problem}{wish}|{name} here. {problem}{wish}|{problem}{wish} Regards, {name}",
    "city": "Paris|London|Berlin|Madrid|Tokyo|Chicago|Toronto|Sydney|Rome|Dublin|Boston|Lisbon|Oslo|Seoul",
    "category": "books|toys|garden|kitchen|sports|electronics|clothing|music|office|beauty",
    "status": "shipped|pending|cancelled|returned|delivered",
    "year": "2019|2020|2021|2022|2023|2024",
    "few": "3|5|10|15|20",
    "amount": "{digit}0|{digit}00|{digit}5",
    "show": "List|Show|Find|Give me|I need|Get",
    "question": "{show} the customers in {city} who have {status} orders.|"
    "{show} the {few} customers who spent the most in {year}.|"
    "How many {status} orders did customers from {city} place?|"
    "What is the total revenue from {category} products in {year}?|"
    "{show} the names of customers who bought a {product}.|"
    "{show} the {few} best-selling products in the {category} category.|"
    "Which products has {first} {last} ordered?|What is the average order quantity for each city in {year}?|"
    "{show} {category} products over {amount} dollars that were never ordered.|"
    "Which customers in {city} placed more than {digit} orders?|"
    "{show} the revenue by category for {status} orders.|When did {first} {last} last order a {product}?|"
    "How many units of each {category} product were sold in {city}?|"
    "{show} all {status} orders from {year} with the customer name and the product name.|"
    "Which city has the most orders of products under {amount} dollars?|"
    "How much has {first} {last} spent on {category}?",
}
KINDS = {
    "tickets": (
        "Turn the customer's message into a support ticket. Reply only with JSON that has the keys "
        "customer_name, order_id, product, category, priority and summary.",
        "Message: {ticket}\nJSON ticket:",
    ),
    "sql": (
        "Write one SQL query for these tables.\ncustomers(id, name, city)\n"
        "products(id, name, category, price)\norders(id, customer_id, product_id, quantity, status, date)",
        "{question}\nJoin the tables as needed. Reply with only a ```sql code block.",
    ),
}


def expand(template: str, rng: random.Random) -> str:
    """Replace each {name} in the template with a random one of its phrases."""

    def choose_phrase(match: re.Match[str]) -> str:
        alternatives = PHRASES[match[1]].split("|")
        return expand(rng.choice(alternatives), rng)

    return re.sub(r"\{(\w+)\}", choose_phrase, template)


def write_traffic(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for kind, (system, template) in KINDS.items():
        rng = random.Random(kind)
        prompts: set[str] = set()
        while len(prompts) < NUM_TRAINING + NUM_UNSEEN:
            prompts.add(expand(template, rng))
        lines = []
        for prompt in rng.sample(sorted(prompts), len(prompts)):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
            lines.append(json.dumps({"messages": messages, "temperature": 0, "max_tokens": 96}) + "\n")
        (folder / f"{kind}.jsonl").write_text("".join(lines[:NUM_TRAINING]))
        (folder / f"{kind}-unseen.jsonl").write_text("".join(lines[NUM_TRAINING:]))


if __name__ == "__main__":
    write_traffic(Path(sys.argv[1]))
