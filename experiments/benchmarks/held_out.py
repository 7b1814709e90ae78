"""Realistic models that no engine was tuned on. Keep it so: race them, but don't profile them.

Their terms are in held_out.json, each beside its standard error. held_out_terms.py finds them without pa_sim.
"""

import json
from functools import partial
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from experiments.known import Known

TERMS = Path(__file__).with_suffix(".json")


def lending() -> None:
    """A loan's approval and the balance a year on, with correlated ratios, a lookup by trade and a scorecard."""
    trade = pyro.sample("trade", dist.Categorical(torch.tensor([0.35, 0.25, 0.2, 0.12, 0.08])))
    years = pyro.sample("years", dist.Weibull(torch.tensor([6.0, 9.0, 4.0, 12.0, 3.0])[trade], 1.4))
    staff = pyro.sample("staff", dist.NegativeBinomial(3.0, logits=-0.2 + 0.4 * torch.log1p(years)))
    sales = pyro.sample("sales", dist.LogNormal(4.0 + 0.7 * torch.log1p(staff), 0.6)).log() - 5.2
    covariance = torch.tensor([[1.0, -0.4, 0.3], [-0.4, 1.0, -0.2], [0.3, -0.2, 1.0]])
    centre = sales[..., None] * torch.tensor([0.3, -0.1, 0.2]) + years[..., None] * torch.tensor([0.02, -0.03, 0.0])
    margin, leverage, cash = pyro.sample("ratios", dist.MultivariateNormal(centre, covariance)).unbind(-1)
    owner = pyro.sample("owner", dist.Bernoulli(logits=-0.4 + 0.08 * years + 0.3 * cash))
    usage = pyro.sample("usage", dist.Beta(2.0 * torch.exp(0.25 * leverage), 3.0 * torch.exp(0.2 * cash)))
    arrears = pyro.sample("arrears", dist.Poisson(torch.exp(-1.2 + 1.8 * usage - 0.3 * margin)))
    asked = pyro.sample("asked", dist.Gamma(4.0, 4.0 * torch.exp(-0.5 * sales - 0.2 * leverage)))
    points = 0.5 * margin - 0.4 * leverage - 0.7 * arrears.clamp(max=3.0) + 0.6 * (years > 3.0) - 1.2 * usage
    x = pyro.sample("X", dist.Bernoulli(logits=1.0 + points + 0.7 * owner - 0.5 * asked.log()))
    cycle = torch.tensor([0.0, 0.1, -0.15, 0.05, -0.3])[trade]
    growth = cycle + 0.12 * margin - 0.08 * arrears + 0.1 * cash * (1.0 - usage) + x * (0.15 - 0.05 * leverage)
    pyro.sample("Y", dist.Gamma(6.0, 6.0 * torch.exp(-growth - 0.3 * sales - 0.1 * owner - 0.1 * asked.log())))


def referral() -> None:
    """Two latent traits behind a questionnaire of 18 items. Referral for therapy follows the two sum scores."""
    young = pyro.sample("young", dist.Bernoulli(0.35))
    events = pyro.sample("events", dist.Geometric(0.5 - 0.1 * young))
    support = pyro.sample("support", dist.Beta(4.0, 2.0 + 0.3 * events))
    low_mood = pyro.sample("low_mood", dist.Normal(0.4 * torch.log1p(events) * (2.0 - support) - 1.2 * support, 0.9))
    worry = pyro.sample("worry", dist.Normal(0.6 * low_mood + 0.3 * young, 0.8))

    def sum_score(scale: str, trait: Tensor, items: int) -> Tensor:
        total = torch.tensor(0.0)
        for item in range(items):
            discrimination, difficulty = 0.8 + 0.3 * (item % 4), -1.0 + 2.2 * item / items
            logits = discrimination * (trait - difficulty)
            total = total + pyro.sample(f"{scale}{item + 1}", dist.Bernoulli(logits=logits))
        return total

    mood_score, worry_score = sum_score("mood", low_mood, 10), sum_score("worry", worry, 8)
    sleep = pyro.sample("sleep", dist.Normal(7.0 - 0.3 * low_mood - 0.3 * worry, 1.0))
    insured = pyro.sample("insured", dist.Bernoulli(logits=0.5 + 1.5 * support - 0.7 * young))
    flagged = ((mood_score >= 6) | (worry_score >= 6)).float()
    concern = 1.2 * flagged + 0.12 * (mood_score + worry_score) + 0.4 * (sleep < 6.0)
    x = pyro.sample("X", dist.Bernoulli(logits=-2.8 + concern + 0.7 * insured))
    burden = 0.5 * low_mood + 0.3 * worry + 0.06 * mood_score + 0.04 * worry_score - 0.1 * (sleep - 7.0) - 0.2 * insured
    pyro.sample("Y", dist.Binomial(10, logits=-1.3 + burden - x * (0.3 + 0.4 * support)))


def dialysis() -> None:
    """Early dialysis in intensive care and the days survived, with clinical formulas and a score made of cut-offs."""
    age = 18.0 + 80.0 * pyro.sample("age", dist.Beta(4.0, 2.8))
    male = pyro.sample("male", dist.Bernoulli(0.58))
    mass = pyro.sample("mass", dist.LogNormal(4.25 + 0.15 * male, 0.2))
    chronic = pyro.sample("chronic", dist.Binomial(6, logits=-3.6 + 0.03 * age + 0.004 * mass))
    septic = pyro.sample("septic", dist.Bernoulli(logits=-0.8 + 0.2 * chronic))
    shock = pyro.sample("shock", dist.Chi2(2.0 + 2.0 * septic)) / 3
    pressure = pyro.sample("pressure", dist.StudentT(6.0, 82.0 - 7.0 * shock, 8.0))
    lactate = pyro.sample("lactate", dist.LogNormal(0.2 + 0.5 * torch.log1p(shock) + 0.3 * (pressure < 65.0), 0.4))
    creatinine = pyro.sample("creatinine", dist.LogNormal(0.15 * male + 0.12 * chronic + 0.3 * shock.sqrt(), 0.45))
    clearance = (140.0 - age) * mass * (0.85 + 0.15 * male) / (72.0 * creatinine)
    urine = pyro.sample("urine", dist.Gamma(3.0, 3.0 / (0.2 + 1.2 * clearance / (clearance + 50.0))))
    potassium = pyro.sample("potassium", dist.Normal(4.0 + 1.2 * torch.exp(-clearance / 30.0) + 0.05 * lactate, 0.5))
    platelets = pyro.sample("platelets", dist.Gamma(5.0, 5.0 / (230.0 - 60.0 * septic)))
    ventilated = pyro.sample("ventilated", dist.Bernoulli(logits=-1.2 + 0.6 * septic + 0.3 * lactate))
    score = (
        (creatinine[..., None] > torch.tensor([1.2, 2.0, 3.5, 5.0])).sum(-1)
        + (platelets[..., None] < torch.tensor([150.0, 100.0, 50.0, 20.0])).sum(-1)
        + (pressure < 70.0)
        + 2.0 * ventilated
    )
    urgency = 1.5 * torch.relu(potassium - 5.0) + 1.1 * (urine < 0.5) - 0.6 * torch.log(clearance / 60.0)
    x = pyro.sample("X", dist.Bernoulli(logits=-2.6 + urgency + 0.2 * score - 0.8 * (age > 80.0)))
    hazard = 0.025 * (age - 65.0) + 0.15 * score + 0.35 * lactate.log() + 0.12 * chronic + 0.2 * (potassium - 4.2) ** 2
    hazard = hazard - 0.3 * urine.clamp(max=1.0) - x * (0.1 + 0.3 * (potassium > 5.0))
    pyro.sample("Y", dist.Weibull(60.0 * torch.exp(-hazard / 1.3), 1.3))


def voyage() -> None:
    """A cargo ship's speed in knots and a day's fuel in tonnes, from the cube law and the resistance of weather."""
    size = pyro.sample("size", dist.Categorical(torch.tensor([0.3, 0.35, 0.25, 0.1])))
    design_speed = torch.tensor([13.5, 14.0, 14.5, 15.0])[size]
    deadweight = torch.tensor([35.0, 58.0, 80.0, 180.0])[size]
    months_afloat = pyro.sample("months_afloat", dist.Gamma(2.5, 0.1 + 0.0002 * deadweight))
    fouling = pyro.sample("fouling", dist.Beta(1.5 + 0.08 * months_afloat, 14.0))
    laden = pyro.sample("laden", dist.Bernoulli(logits=0.8 - 0.004 * deadweight))
    winter = pyro.sample("winter", dist.Bernoulli(0.4))
    wind = pyro.sample("wind", dist.Weibull(7.5 + 2.5 * winter, 2.1))
    ahead = torch.cos(pyro.sample("bearing", dist.Uniform(0.0, torch.pi)))
    waves = pyro.sample("waves", dist.LogNormal(torch.log(0.6 + 0.3 * winter + 0.016 * wind**2), 0.25))
    current = pyro.sample("current", dist.Laplace(-0.02 * wind * ahead, 0.35))
    delay = pyro.sample("delay", dist.Poisson(0.5 + 0.25 * waves + 0.6 * laden + 2.0 * fouling))
    berth_queue = pyro.sample("berth_queue", dist.NegativeBinomial(2.0, logits=0.3 * winter + 0.005 * deadweight))
    hurry = torch.tanh(0.3 * (delay - 0.5 * berth_queue))
    planned = design_speed * (0.9 - 0.04 * laden + 0.1 * hurry - 0.2 * fouling) - 0.5 * current
    safe = design_speed * torch.exp(-0.05 * torch.relu(waves - 2.0) * (1.0 + 0.6 * ahead))
    x = pyro.sample("X", dist.LogNormal(torch.minimum(planned, safe).log(), 0.07))
    displacement = deadweight * (0.55 + 0.6 * laden)
    calm_water = 1.7 * displacement ** (2 / 3) * (x / design_speed) ** 3 * (1.0 + fouling)
    air = 0.0012 * x * (0.514 * x + wind * ahead).clamp(min=0.0) ** 2
    sea = 0.03 * x * waves.clamp(max=8.0) ** 2 * (0.6 + 0.4 * ahead)
    pyro.sample("Y", dist.Gamma(100.0, 100.0 / (2.5 + calm_water + air + sea)))


_unsolved = partial(Known, truth=list)
MODELS = {
    "lending": _unsolved("9 confounders, one a correlated vector; a scorecard", lending, 1.0),
    "referral": _unsolved("25 confounders: traits and questionnaire items", referral, 1.0),
    "dialysis": _unsolved("13 confounders; clinical formulas and cut-offs", dialysis, 1.0),
    "voyage": _unsolved(
        "8 confounders and 3 instruments; a ship's speed", voyage, 13.0, instruments=("current", "delay", "berth_queue")
    ),
}
HELD_OUT = {name: MODELS[name].with_sampled(**stored) for name, stored in json.loads(TERMS.read_text()).items()}
