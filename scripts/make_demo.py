"""Generate the synthetic demo corpus in configs/demo: ``python scripts/make_demo.py``.

The "voices" are buzzing vowels, not speech, and the ratings come from a formula. The voice carries most of the arousal
(pitch, tempo, level) and the text most of the valence, so the emotion needs both.
"""

import csv
from pathlib import Path

import av
import numpy as np

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "configs" / "demo"
SAMPLE_RATE = 16_000
SPEAKER_COUNT, UTTERANCE_COUNT = 15, 24
VOWEL_FORMANTS = [(730, 1090), (530, 1840), (390, 1990), (570, 840), (440, 1020)]
TOPICS = ["The meeting", "Our trip", "That film", "The new flat", "Dinner", "My week", "The concert", "The lecture"]
VERDICTS = [
    ["dreadful", "a disaster", "horrible", "miserable"],
    ["poor", "a bit disappointing", "rather dull", "not good"],
    ["average", "on Tuesday", "as usual", "in town"],
    ["pleasant", "quite nice", "fairly good", "enjoyable"],
    ["wonderful", "a delight", "fantastic", "brilliant"],
]
OPENERS = ["", "Well, ", "Honestly, ", "You know, "]
EMOTIONS = {(True, True): "happy", (True, False): "calm", (False, True): "angry", (False, False): "sad"}


def synthesize_voice(base_pitch: float, arousal: float, valence: float, random: np.random.Generator) -> np.ndarray:
    """Return four syllables: harmonics of a gliding pitch, shaped by two formants."""
    syllables = []
    for _ in range(4):
        progress = np.linspace(0, 1, int(SAMPLE_RATE * (0.2 - 0.06 * arousal) * random.uniform(0.85, 1.15)))
        pitch = base_pitch * 2 ** (0.4 * arousal + random.normal(0, 0.04) + 0.15 * valence * progress)
        harmonics = np.arange(1, int(3800 / pitch.max()))[:, None]
        formants = VOWEL_FORMANTS[random.integers(len(VOWEL_FORMANTS))]
        strength = sum(1 / (1 + ((harmonics * pitch - formant) / 150) ** 2) for formant in formants) + 0.15
        waves = (
            np.sin(2 * np.pi * harmonics * np.cumsum(pitch) / SAMPLE_RATE) * strength / harmonics ** (1 - 0.4 * arousal)
        )
        syllables.append(waves.sum(0) * np.sin(np.pi * progress) ** 0.6)
    sound = np.concatenate(syllables)
    return sound / np.abs(sound).max() * 0.25 * 2 ** (arousal + random.normal(0, 0.15))


def generate_sentence(valence: float, arousal: float, random: np.random.Generator) -> str:
    verdict = random.choice(VERDICTS[int(np.clip(round(2 + 2.2 * valence), 0, 4))])
    text = f"{random.choice(OPENERS)}{random.choice(TOPICS).lower()} was {verdict}{'!' if arousal > 0.5 else '.'}"
    return text[0].upper() + text[1:]


def write_opus(path: Path, waveform: np.ndarray) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libopus", rate=SAMPLE_RATE, layout="mono", bit_rate=16_000)
        frame = av.AudioFrame.from_ndarray(waveform[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])


def main() -> None:
    random = np.random.default_rng(0)
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    rows: list[list[object]] = [["id", "audio", "start", "end", "text", "speaker", "valence", "arousal", "emotion"]]
    for speaker in (f"s{number:02}" for number in range(1, SPEAKER_COUNT + 1)):
        base_pitch, recording = random.uniform(110, 210), np.zeros(0)
        for number in range(1, UTTERANCE_COUNT + 1):
            valence, arousal = random.uniform(-1, 1, 2)
            voice_affect, text_affect = np.array([valence, arousal]) + random.normal(0, [(0.8, 0.15), (0.15, 0.8)])
            start = len(recording)
            recording = np.concatenate(
                [
                    recording,
                    synthesize_voice(base_pitch, voice_affect[1], voice_affect[0], random),
                    np.zeros(SAMPLE_RATE // 10),
                ]
            )
            times = [f"{sample / SAMPLE_RATE:.3f}" for sample in (start, len(recording) - SAMPLE_RATE // 20)]
            ratings = [f"{valence:.3f}", f"{arousal:.3f}", EMOTIONS[bool(valence > 0), bool(arousal > 0)]]
            text = generate_sentence(text_affect[0], text_affect[1], random)
            rows.append([f"{speaker}_{number:02}", f"{speaker}.ogg", *times, text, speaker, *ratings])
        write_opus(OUTPUT_DIRECTORY / f"{speaker}.ogg", recording + random.normal(0, 0.002, len(recording)))
    with (OUTPUT_DIRECTORY / "manifest.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
