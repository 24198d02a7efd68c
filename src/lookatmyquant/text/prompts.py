"""Openings for the model to continue, written for this project. Together they cover what people use models for."""

PROSE = (
    "The city council voted on Tuesday to close the old harbour bridge, after engineers reported that",
    "Lake Verran is a glacial lake in the northern highlands, about 14 kilometres long. It was first surveyed in 1862 by",
    "Margaret Ellison (12 March 1904 – 8 June 1987) was a British painter and stage designer, best known for",
    "The rain had not stopped for three days when Tomas finally opened the letter. “You won't believe this,” he said,",
    "Enzymes speed up chemical reactions by lowering their activation energy. In living cells,",
    "The siege began in the spring of 1644, when an army of some 9,000 men under the command of",
    "Shares fell sharply on Friday after the central bank warned that inflation, now at 4.2 per cent,",
    "The album, the band's third, was recorded in Nashville over six weeks and released in October 1998. Critics",
    "I bought this tent last summer and have now used it on four trips, so here is my honest opinion.",
    "United came from two goals down to win 3–2 in the final match of the season, with",
    "Patients who take the drug for more than six months should be monitored for",
    "The court held that the contract was void, because the defendant had failed to",
    "Philosophers have long disagreed about whether free will is compatible with determinism. One view holds that",
    "The storm formed off the coast on 17 August and strengthened as it moved north-west. By the next morning,",
    "Preheat the oven to 190 °C. While it warms, chop two onions and",
    "In the second episode of the series, which first aired in 2011, the detective travels to",
    "The grey-headed warbler is a small songbird found in the forests of South-East Asia. The species was described",
    "“We have never seen anything like it,” said a spokeswoman for the charity, which has worked in the region since",
    "The church was built in the twelfth century and enlarged in 1530. Its tower, which stands",
    "The game is a role-playing adventure developed for home consoles. Players control",
)

CODE = (
    'import json\nfrom pathlib import Path\n\n\ndef load_records(path: Path) -> list[dict]:\n    """Read one record a line."""\n',
    "#include <stdio.h>\n#include <vector>\nusing namespace std;\n\n// Return the longest increasing run.\nvector<int> longest_run(",
    "/* Group the orders by customer and add up their totals. */\nconst groupOrders = (orders) => {\n",
    "import java.util.*;\n\npublic class Inventory {\n    /**\n     * Removes an item and returns how many are left.\n",
    'package main\n\nimport (\n\t"fmt"\n\t"strings"\n)\n\n// CountWords reports how often each word occurs.\nfunc CountWords(',
    "use std::collections::HashMap;\n\n/// Merge two sorted lists.\nfn merge(left: Vec<i32>, right: Vec<i32>) -> Vec<i32> {\n",
    "-- Monthly revenue by region\nSELECT r.name, SUM(o.amount) AS revenue\nFROM",
    '{\n  "name": "weather-service",\n  "version": "2.4.1",\n  "endpoints": [\n    {"path": "/forecast",',
)

MATHS = (
    "Problem: A train covers 180 km in 2.5 hours. At that speed, how far does it go in 40 minutes?\nSolution:",
    "Theorem. If $f$ is continuous on $[a, b]$, then $\\int_a^b f(x)\\,dx = f(c)(b - a)$ for some $c$.\nProof.",
    "Solve 3x^2 - 14x + 8 = 0.\nStep 1:",
    "| Year | Population | Change |\n|---|---|---|\n| 1990 | 48,213 | +3.1% |\n| 2000 |",
)

QUESTIONS = (
    "Why is the sky blue during the day but red at sunset?",
    "Write a short, polite email asking my landlord to repair the heating.",
    "Write a Python function that checks whether a string is a palindrome, and explain it.",
    "What are the pros and cons of renting compared with buying a home?",
    "Sam has 24 apples, gives away a third and buys 7 more. How many does he have? Think step by step.",
    "Plan three days in Lisbon for a family with two small children.",
    "Tell me a story about a lighthouse keeper who finds a map.",
    "Summarise the causes of the First World War in five bullet points.",
    "¿Puedes explicarme cómo funcionan las vacunas y por qué a veces necesitamos varias dosis?",
    "Посоветуй, как начать учить программирование с нуля и сколько времени это займёт.",
    "Wie bereite ich mich am besten auf ein Vorstellungsgespräch vor?",
    "请介绍一下怎样养成良好的睡眠习惯。",
)

LANGUAGES = (
    "Die Stadt liegt am linken Ufer des Flusses und war im Mittelalter ein wichtiger Handelsplatz. Nach dem Krieg",
    "Le gouvernement a annoncé mercredi une série de mesures destinées à soutenir les agriculteurs, alors que",
    "Los vecinos del barrio llevan meses pidiendo al ayuntamiento que repare la escuela, pero según el alcalde",
    "O ministro afirmou ontem que as negociações com os sindicatos vão continuar, embora não haja",
    "Il museo, inaugurato nel 1932, conserva una delle più importanti collezioni di arte antica della regione e",
    "Поздно вечером, когда гости уже разъехались, старый доктор вышел в сад и долго смотрел на дорогу. Он",
    "这座城市位于长江中游，历史悠久，是重要的交通枢纽。二十世纪初，随着铁路的建成，",
    "この地域は古くから交通の要所として栄え、江戸時代には多くの旅人が訪れた。明治以降は",
    "우리 사회는 지난 수십 년 동안 빠르게 변화해 왔으며, 특히 교육과 경제의 관계에 대한 연구는",
    "تقع المدينة على ساحل البحر، وقد كانت منذ القرن العاشر مركزاً مهماً للتجارة والعلم، حيث",
    "यह शहर नदी के किनारे बसा है और अपने पुराने मंदिरों के लिए जाना जाता है। उन्नीसवीं सदी में",
    "Thành phố nằm ở miền Trung và là một trung tâm kinh tế quan trọng của cả nước. Trong những năm gần đây,",
    "Araştırmacılar, geçen yıl yapılan çalışmanın sonuçlarına göre şehirlerde hava kirliliğinin",
    "Miasto zostało założone w trzynastym wieku i przez długi czas należało do najważniejszych ośrodków",
)

TEXTS = PROSE, CODE, MATHS, LANGUAGES
