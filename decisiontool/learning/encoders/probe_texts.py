"""Model-written texts of varied subject and length, on which a converted model is checked."""

PROBE_TEXTS = [
    "I was charged twice for one order, and the second payment is still pending.",
    "refund",
    "Where is my parcel?",
    "The app crashes on launch after the update, with error 0x80070057.",
    "Please close my account and delete my data.",
    "WIN a FREE cruise!!! Text YES to claim your prize",
    "thanks, that fixed it :)",
    "Can we move Tuesday's meeting to 3 pm?",
    "NullPointerException in Parser.readToken(Parser.java:212) when the file is empty",
    "The central bank left interest rates unchanged, citing slower growth in exports.",
    "The home side won 3-1 after two late goals.",
    "I feel anxious and can't sleep before exams.",
    "Set an alarm for six tomorrow morning",
    "The tenant shall give sixty days' written notice before ending this agreement.",
    "Take one tablet twice a day with food.",
    "The soup was cold, the waiter was rude, and we won't be coming back.",
    "How do I reset my password? The link in the email has expired.",
    "No.",
    "A dog is running along the beach with a ball.",
    "Our flight was cancelled because of snow. We spent the night at the airport, and nobody could "
    "tell us where our bags were or when the next plane would leave.",
    "Ma commande n'est toujours pas arrivée.",
    "Ich möchte meine Adresse ändern.",
    "我的银行卡丢了,怎么办?",
    '{"tier": "gold", "amount": 720, "country": "PT"}',
]
