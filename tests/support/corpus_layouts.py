"""Writers of small synthetic corpora with real audio, in the layouts of MELD and FinnAffect."""

import numpy as np
import pandas as pd
import soundfile
from helpers import encode_audio, make_rows, make_tone

# The clip directory, the dialogue id and the row count of each split.
MELD_SPLITS = {
    "train": ("train_splits", 125, 9),
    "dev": ("dev_splits_complete", 110, 8),
    "test": ("output_repeated_splits_test", 125, 4),
}


def write_meld(directory):
    """Write MELD with a corrupt train clip, a missing dev clip, and one unlisted clip in each split."""
    root = directory / "MELD.Raw"
    for split, (directory_name, dialogue_id, row_count) in MELD_SPLITS.items():
        (root / directory_name).mkdir(parents=True)
        columns = {
            "Sr No.": range(row_count),
            "Speaker": "Ann",
            "Sentiment": "neutral",
            "Dialogue_ID": dialogue_id,
            "Utterance_ID": range(row_count),
            "Emotion": np.resize(["joy", "anger"], row_count),
            "Utterance": np.resize(["It\x92s a good day", "Bad, very bad"], row_count),
            "StartTime": "0:14:59,800",
            "EndTime": "00:15:00,500",
        }
        pd.DataFrame(columns).to_csv(root / f"{split}_sent_emo.csv", index=False)
        for index in range(row_count + 1):
            # Only two distinct waveforms keep transcription fast.
            waveform = np.pad(make_tone(200 + 300 * (index % 2), 0.3, 48_000), 9600)
            channels = [waveform * (channel == 2) for channel in range(6)]
            encode_audio(root / directory_name / f"dia{dialogue_id}_utt{index}.mp4", "aac", 48_000, "5.1", channels)
    corrupt_path = root / "train_splits/dia125_utt3.mp4"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:200])
    (root / "dev_splits_complete/dia110_utt7.mp4").unlink()
    return directory


def write_finnaffect(directory, row_count=44):
    """Write FinnAffect. All five raters rated the first three rows (speakers 0 to 2), and none the last four."""
    rows = make_rows(row_count)
    for name in ("annotations_and_metadata", "wavs", "txts", "txts_filtered"):
        (directory / name).mkdir(parents=True)
    for target in ("valence", "arousal"):
        table = pd.DataFrame(index=rows.index)
        for rater in range(1, 6):
            is_rated = (rows.index < 3) | (rows.index % 5 == rater - 1)
            table[f"a{rater}"] = (rows[target] + 0.1 * rater).where(is_rated)
        table = table.assign(mean=table.mean(axis=1))[:-4].reindex(rows.index)
        table.to_csv(directory / f"annotations_and_metadata/{target}_normalized.csv")
    speakers = pd.DataFrame({"speaker id": rows["speaker"].astype(int), "speaker gender": "f"})
    speakers.to_csv(directory / "annotations_and_metadata/metadata.csv")
    for index, row in rows.iterrows():
        soundfile.write(directory / f"wavs/{index}.wav", make_tone(300 + 50 * row["b"], 0.3), 16_000)
        (directory / f"txts/{index}.txt").write_text(f"[noise] {row['text']}\n")
        (directory / f"txts_filtered/{index}.txt").write_text(f"{row['text']}\n")
    return directory
